model: {onnx: speaker.onnx}
split: [total]
profiles:
  - {phonemes: [1, 4, 8], length: [1, 16, 64]}
builder: {specialize: false}
target: rtx
