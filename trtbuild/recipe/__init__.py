"""Recipes: YAML in, frozen models out, with the file and line of every key."""

from trtbuild.recipe.loading import load_recipe, load_recipes
from trtbuild.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe", "load_recipes"]
