model: {torch: "trtbuild.example:untrained", args: {classes: 10}}
inputs:
  image: {shape: [batch, 3, 32, 32]}
outputs: [logits]
profiles:
  - batch: [1, 2, 4]
data: random
precision: int8
target: rtx
