"""Calls a torch model with flat named tensors, whatever its signature is."""
