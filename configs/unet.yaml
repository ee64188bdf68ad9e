# For the U-Net of a pipeline such as Stable Diffusion, add `args: {subfolder: unet}`.
model:
  diffusers: google/ddpm-cifar10-32

profiles:
  - batch: [1, 4, 16]

precision: fp16
