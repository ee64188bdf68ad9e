"""Locates a fault of TensorRT's in the final graph, and finds a form that avoids it."""
