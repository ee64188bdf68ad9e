"""Rewrites ONNX graphs for TensorRT. `registry.PASSES` lists the passes in the order they run."""
