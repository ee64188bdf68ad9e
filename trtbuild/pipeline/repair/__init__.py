"""Locates the nodes of an ONNX graph that trigger a TensorRT bug, and finds a workaround."""
