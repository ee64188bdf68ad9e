"""Constructs a torch model, and loads its weights."""
