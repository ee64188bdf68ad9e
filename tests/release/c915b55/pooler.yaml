model: {onnx: pooler.onnx}
profiles:
  - {batch: [1, 2, 4], length: [2, 6, 8]}
data: samples.npz
precision: fp16
builder: {specialize: false, buckets: {batch: [4], length: [8]}}
target: rtx
