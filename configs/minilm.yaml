# The inputs, input_ids and attention_mask of shape [batch, sequence], come from the checkpoint.
model:
  huggingface: sentence-transformers/all-MiniLM-L6-v2

outputs: [last_hidden_state]

profiles:
  - batch: [1, 8, 32]
    sequence: [1, 128, 512]

precision: fp16
