"""Chooses the test inputs, and runs the original model on them to get the expected outputs."""
