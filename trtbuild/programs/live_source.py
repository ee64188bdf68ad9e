"""Lets a recipe name a module that exists in this process, and samples that were recorded for it.

`model` and `samples` are an ordinary factory and generator, so the pipeline and its cache treat
them as they treat the user's own Python.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from trtbuild.data import Arrays
from trtbuild.errors import ModelError, RecipeError, first_line
from trtbuild.frontends.torch.loading import widening
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.programs.recording.variants import Variant
from trtbuild.recipe import Recipe
from trtbuild.recipe.yaml.document import Document
from trtbuild.recipe.yaml.validation import validate

_current: ContextVar[tuple[Any, Variant]] = ContextVar("live_source")


@contextmanager
def recipe_for(module: Any, variant: Variant, keys: Mapping[str, Any]) -> Iterator[Recipe]:
    """Yield a recipe with these `keys` for a live module. It can be built only inside the block."""
    source = {"model": {"torch": f"{__name__}:model"}, "data": f"{__name__}:samples"}
    recipe = validate(Document(source | dict(keys), {(): "trtbuild.compile"}))
    token = _current.set((module, variant))
    try:
        with widening.export_defaults():
            yield recipe
    finally:
        _current.reset(token)


def model() -> LoadedModel:
    module, variant = _given()
    try:
        copy = widening.widened_copy(module)
    except Exception as error:  # A module may hold any object, such as a lock or an open file.
        raise ModelError(f"the module cannot be copied: {first_line(error)}") from error
    widening.remove_own_hooks(copy)
    return LoadedModel(copy.eval(), containers=variant.containers)


def samples() -> Iterator[Arrays]:
    return (read() for read in _given()[1].samples)


def _given() -> tuple[Any, Variant]:
    if (given := _current.get(None)) is None:
        raise RecipeError(
            "this build comes from `trtbuild.compile`, so only that program has its model",
            fix="run the program again",
        )
    return given
