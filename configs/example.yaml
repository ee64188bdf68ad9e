model:
  torch: trtbuild.example:untrained  # yours would be like models.py:Net
  args: {classes: 10}

inputs:
  image: {shape: [batch, 3, height, width], range: [0, 1]}
outputs: [logits]

profiles:
  - batch: [1, 8, 32]  # min, opt, max
    height: {min: 32, opt: 64, max: 128, step: 8}
    width: {min: 32, opt: 64, max: 128, step: 8}

precision: fp16
