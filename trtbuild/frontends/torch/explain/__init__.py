"""Finds the line of a torch model that made its export fail."""
