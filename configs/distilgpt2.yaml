# The logits of a whole sequence, with no KV cache.
model:
  huggingface: distilbert/distilgpt2

profiles:
  - batch: [1, 1, 4]
    sequence: [1, 64, 256]

precision: fp16
