# With no decoder inputs in the recipe, an encoder-decoder checkpoint gives its encoder.
model:
  huggingface: openai/whisper-tiny

profiles:
  - batch: [1, 1, 4]

precision: fp16
