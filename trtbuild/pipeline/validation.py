"""Finds the mistakes in a recipe that need neither the model nor a GPU to detect."""

from __future__ import annotations

from trtbuild.engine.builder_options import check_supported
from trtbuild.profiles.buckets import check_buckets
from trtbuild.profiles.optimization import check_profile_limits
from trtbuild.recipe import Recipe
from trtbuild.targets.target import installed_release, resolve


def validate_recipe(recipe: Recipe) -> None:
    """Raise on too many profiles, invalid buckets, or builder options that the target lacks."""
    check_profile_limits(recipe.profiles)
    check_buckets(recipe.builder.buckets, recipe.profiles)
    target = resolve(recipe.target)
    # With no TensorRT installed, `auto` does not say which one will get the graph.
    if recipe.target != "auto" or installed_release(target.flavor):
        check_supported(recipe.builder, target)
