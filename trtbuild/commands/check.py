"""`build --check`: the mistakes that show without loading a model or running the recipe's code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild.engine.options import check_options
from trtbuild.errors import Key, MachineError, RecipeError
from trtbuild.inspection.outline import read_outline
from trtbuild.profiles.optimization import check_profiles
from trtbuild.profiles.signature import complete, refine
from trtbuild.recipe import Recipe
from trtbuild.recipe.fields import is_reference
from trtbuild.recipe.validation import dotted
from trtbuild.target import installed_release, resolve

# Paths that a build makes, and values that are the user's own business.
_NOT_READ = (("builder", "timing_cache"), ("model", "args"), ("inputs",), ("outputs",))


def check_recipe(recipe: Recipe) -> None:
    for key, path in _paths(recipe.as_json(), ()):
        if not path.exists():
            raise RecipeError(f"`{dotted(key)}` names {path}, which does not exist", key=key)
    target = resolve(recipe.target)
    if recipe.target != "auto" or installed_release(target.flavor):
        with suppress(MachineError):  # the machine that checks need not be the one that builds
            check_options(recipe.builder, target, None)
    if recipe.passes.skip:
        from trtbuild.passes.runner import selected

        selected(recipe.passes)
    if recipe.model.onnx:
        outline = read_outline(recipe.model.onnx)
        if not outline.unranked:
            named = {name for profile in recipe.profiles for name in profile}
            check_profiles(refine(outline.declared(named), recipe.inputs), recipe.profiles)
    elif recipe.model.torch and recipe.inputs:  # other sources know inputs of their own
        check_profiles([complete(*each) for each in recipe.inputs.items()], recipe.profiles)


def _paths(value: Any, key: Key) -> Iterator[tuple[Key, Path]]:
    """A recipe holds each of its paths as an absolute one."""
    if key in _NOT_READ:
        return
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(item, (*key, part))
    elif isinstance(value, str):
        path = Path(value.rpartition(":")[0] if is_reference(value) else value)
        if path.is_absolute():
            yield key, path
