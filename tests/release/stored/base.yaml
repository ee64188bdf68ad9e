model: {onnx: source.onnx}
profiles:
  - batch: [1, 4, 8]
  - batch: {min: 8, opt: 16, max: 32, step: 8}
target: rtx
