"""Proves that a trace holds for the whole profile, or finds the shapes to check it at."""
