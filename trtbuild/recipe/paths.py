"""The files and folders that a recipe names."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtbuild.errors import Key
from trtbuild.recipe.fields import is_reference
from trtbuild.recipe.schema import Recipe

# A build makes the first of these, and the others hold the user's own names and values.
_NOT_READ = (
    ("builder", "timing_cache"),
    ("model", "args"),
    ("inputs",),
    ("outputs",),
    ("state",),
    ("postprocess",),
    ("split",),
)


def named_paths(recipe: Recipe) -> Iterator[tuple[Key, Path]]:
    """Each path that a build must read, with the key that names it."""
    for key, text in _strings(recipe.as_json(), ()):
        path = Path(text.rpartition(":")[0] if is_reference(text) else text)
        if path.is_absolute() and not any(key[: len(each)] == each for each in _NOT_READ):
            yield key, path


def argument_paths(recipe: Recipe) -> Iterator[tuple[Key, Path]]:
    """Each text in `model.args` as a path, since the model may open it."""
    return ((key, Path(text)) for key, text in _strings(recipe.model.args, ("model", "args")))


def _strings(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _strings(item, (*key, part))
    elif isinstance(value, str):
        yield key, value
