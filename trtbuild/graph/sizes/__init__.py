"""Infers the shapes of a graph's tensors. docs/sizes.md says which method to use when."""
