model:
  huggingface: facebook/wav2vec2-base-960h

profiles:
  - batch: [1, 1, 4]
    samples: [4000, 32000, 160000]  # at 16 kHz

precision: fp16
