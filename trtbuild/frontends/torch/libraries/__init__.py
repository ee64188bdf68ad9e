"""The model libraries that a recipe can name. Each knows how its models are loaded and called."""
