# A ready ONNX file, so this needs no torch. It is two convolutions with random weights.
model:
  onnx: denoiser.onnx

# The names are the file's own; `trtbuild inspect configs/denoiser.onnx` shows them.
profiles:
  - batch: [1, 1, 4]
    height: [32, 256, 512]
    width: [32, 256, 512]

precision: fp16
