"""Loads YAML recipes into frozen pydantic models, and remembers each key's file and line."""

from trtbuild.recipe.schema.root import Recipe
from trtbuild.recipe.yaml.loading import load_recipe, load_recipes

__all__ = ["Recipe", "load_recipe", "load_recipes"]
