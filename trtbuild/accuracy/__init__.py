"""Runs graphs on the CPU and checks their outputs against the source model's (the reference)."""
