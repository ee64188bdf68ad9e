"""Exports a torch model to ONNX."""
