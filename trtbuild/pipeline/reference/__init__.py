"""Chooses the inputs to check on, and runs the source model on them."""
