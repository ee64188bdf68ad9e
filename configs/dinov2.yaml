model:
  huggingface: facebook/dinov2-small

inputs:
  pixel_values: {shape: [batch, 3, height, width]}

profiles:
  - batch: [1, 4, 16]
    height: {min: 112, opt: 224, max: 518, step: 14}
    width: {min: 112, opt: 224, max: 518, step: 14}

precision: fp16
