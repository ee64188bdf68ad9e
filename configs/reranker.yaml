# The plan works out `token_type_ids` from the separator between the query and the passage.
model:
  huggingface: cross-encoder/ms-marco-MiniLM-L6-v2

profiles:
  - batch: [1, 8, 32]
    sequence: [8, 64, 256]

precision: fp16
