"""Implements `build --check`, which validates a recipe without loading or running the model."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from trtbuild.engine.builder_options import check_options
from trtbuild.errors import Key, MachineError, RecipeError
from trtbuild.graph.io.outline import read_outline
from trtbuild.pipeline.validation import validate_recipe
from trtbuild.profiles.optimization import check_profiles
from trtbuild.profiles.signature import complete, refine, with_state
from trtbuild.recipe import Recipe
from trtbuild.recipe.paths import ROOT, named_paths, root_of
from trtbuild.recipe.yaml.validation import dotted
from trtbuild.targets.target import installed_release, resolve


def check_recipe(recipe: Recipe) -> None:
    for key, path in (*named_paths(recipe), (ROOT, root_of(recipe))):
        _require_existing(key, path)
    validate_recipe(recipe)
    target = resolve(recipe.target)
    if recipe.target != "auto" or installed_release(target.flavor):
        with suppress(MachineError):  # The build may run on another machine.
            check_options(recipe.builder, target, None)
    if recipe.passes.skip or recipe.passes.only:
        from trtbuild.passes.runner import require_known

        require_known(recipe.passes.skip, recipe.passes.only)
    constants = {name for name, given in recipe.inputs.items() if given.is_constant}
    if recipe.preprocess or recipe.has_parts:  # The plan's inputs then depend on the model.
        return
    if recipe.model.onnx:
        outline = read_outline(recipe.model.onnx)
        if not outline.unranked:
            named = {name for profile in recipe.profiles for name in profile}
            free = [spec for spec in outline.declared(named) if spec.name not in constants]
            inputs = with_state(refine(free, recipe.inputs), recipe.state)
            check_profiles(inputs, recipe.profiles)
    elif (recipe.model.torch or recipe.model.program) and recipe.inputs and not recipe.state:
        # Library sources and state buffers add inputs that the recipe does not list.
        inputs = [complete(*each) for each in recipe.inputs.items() if each[0] not in constants]
        check_profiles(inputs, recipe.profiles)


def _require_existing(key: Key, path: Path) -> None:
    try:
        exists = path.exists()
    except OSError as error:  # For example, this user may not enter a folder above the path.
        raise RecipeError(f"`{dotted(key)}` names {path}: {error.strerror}", key=key) from error
    if not exists:
        raise RecipeError(f"`{dotted(key)}` names {path}, which does not exist", key=key)
