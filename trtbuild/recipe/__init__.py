"""Recipes: YAML in, frozen models out, with the file and line of every key."""

from trtbuild.recipe.schema.root import Recipe
from trtbuild.recipe.yaml.loading import load_recipe, load_recipes

__all__ = ["Recipe", "load_recipe", "load_recipes"]
