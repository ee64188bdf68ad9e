# Its backbone needs timm.
model:
  huggingface: facebook/detr-resnet-50

outputs: [logits, pred_boxes]

profiles:
  - batch: [1, 1, 4]
    height: [256, 480, 800]
    width: [256, 640, 1333]

# This model amplifies rounding: on random images, even TF32's puts its boxes out of tolerance.
precision: fp32
builder: {tf32: false}
