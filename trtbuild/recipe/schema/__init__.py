"""Defines the sections of a recipe as frozen pydantic models. `root.py` has the top level."""
