model:
  sentence_transformers: sentence-transformers/all-MiniLM-L6-v2

profiles:
  - batch: [1, 8, 32]
    sequence: [2, 32, 256]

data: {text: sentences.txt}  # use a few hundred of your own
precision: int8
