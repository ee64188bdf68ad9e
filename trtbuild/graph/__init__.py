"""Reads, builds, traverses and infers the shapes of ONNX graphs, using onnx-graphsurgeon."""
