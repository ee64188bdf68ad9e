# The plan takes what the tokenizer makes of a pair: input_ids, attention_mask and token_type_ids.
model:
  huggingface: cross-encoder/ms-marco-MiniLM-L6-v2

profiles:
  - batch: [1, 8, 32]
    sequence: [8, 64, 256]

precision: fp16
