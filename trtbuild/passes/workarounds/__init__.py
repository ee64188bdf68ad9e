"""Rewrites that avoid a fault of some TensorRT release."""
