"""Recognises a detector's outputs, and matches their boxes."""
