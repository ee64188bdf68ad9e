"""Loads a torch model, runs it to get the reference outputs, and exports it to ONNX."""
