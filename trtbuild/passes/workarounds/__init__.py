"""Rewrites that work around bugs in particular TensorRT releases."""
