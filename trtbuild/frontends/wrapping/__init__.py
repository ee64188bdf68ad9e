"""Adds `preprocess` and `postprocess` to a model: in numpy for the reference, and as ONNX nodes."""
