# Needs torchvision. The weights are random: for trained ones, write `weights: DEFAULT` in `args`.
model:
  torch: torchvision.models.detection:maskrcnn_resnet50_fpn
  args: {weights: null, weights_backbone: null, min_size: 320}
  replace:
    torchvision.models.detection.roi_heads.paste_masks_in_image: mask_pasting.py:paste_masks

inputs:
  images.0: {shape: [3, 320, 320], range: [0, 1]}

builder: {tf32: false}  # with random weights, TF32 rounding changes which boxes win
