"""Lowers a graph's precision, where the measured ranges allow it."""
