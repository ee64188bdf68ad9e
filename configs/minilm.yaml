# The plan takes the tokenizer's input_ids, attention_mask and token_type_ids, each [batch, sequence].
model:
  huggingface: sentence-transformers/all-MiniLM-L6-v2

outputs: [last_hidden_state]

profiles:
  - batch: [1, 8, 32]
    sequence: [1, 128, 512]

precision: fp16
