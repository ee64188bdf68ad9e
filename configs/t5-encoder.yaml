model:
  huggingface: google-t5/t5-small
  class: T5EncoderModel

profiles:
  - batch: [1, 4, 16]
    sequence: [1, 64, 512]

precision: fp16
