"""Loads a torch model, runs it for the reference, and exports it."""
