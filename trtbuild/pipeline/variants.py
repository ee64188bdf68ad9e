"""The same model with some keys of its recipe changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.recipe import Recipe
from trtbuild.recipe.settings import ExportSettings


def with_settings(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """`changes` are by dotted key, such as `builder.aux_streams`."""
    for key, value in changes.items():
        section, _, name = key.partition(".")
        if name:
            value = getattr(recipe, section).model_copy(update={name: value})
        recipe = recipe.model_copy(update={section: value})
    return recipe


def variant(pipeline: Pipeline, changes: Mapping[str, Any]) -> Pipeline:
    recipe = with_settings(pipeline.recipe, changes)
    changed = Pipeline(recipe, pipeline.cache, pipeline.left_out)
    if recipe.has_parts or ExportSettings.of(recipe) == ExportSettings.of(pipeline.recipe):
        changed.exported = pipeline.exported  # this saves loading the model again
    return changed
