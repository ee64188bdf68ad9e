"""Exports a torch model to ONNX."""

OPSET = 20  # This is the newest opset that TensorRT 10.3 documents.
