"""The sections of a recipe, as frozen pydantic models. `root.py` holds the whole."""
