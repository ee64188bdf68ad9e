model:
  huggingface: microsoft/resnet-50

inputs:
  pixel_values: {shape: [batch, 3, 224, 224]}

profiles:
  - batch: [1, 8, 32]

precision: fp16
