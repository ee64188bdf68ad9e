"""Identifies the TensorRT release that a recipe targets, and what each release and GPU supports."""
