"""Recognises an object detector's outputs, and matches their boxes with the reference's."""
