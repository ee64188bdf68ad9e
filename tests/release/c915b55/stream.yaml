model: {onnx: stream.onnx}
state: {hidden: next_hidden}
profiles:
  - batch: [1, 2, 4]
builder: {specialize: false, buckets: {batch: [4]}}
target: rtx
