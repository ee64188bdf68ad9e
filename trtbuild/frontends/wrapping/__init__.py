"""`preprocess` and `postprocess`. Each step exists in numpy for the reference, and in ONNX."""
