"""Finds the files and folders that a recipe names."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from trtbuild.errors import Key
from trtbuild.recipe.checkouts import files_of
from trtbuild.recipe.key_paths import strings_in
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.recipe.schema.root import Recipe
from trtbuild.tracking.file_reads import stamp

ROOT = ("model", "root")
# These keys name no input file: a build creates the timing cache, `root` may hold the outputs too,
# and the rest hold free text.
_NOT_READ = (
    ("builder", "timing_cache"),
    ROOT,
    ("model", "args"),
    ("model", "prepare"),
    ("model", "adapter", "args"),
    ("inputs",),
    ("outputs",),
    ("state",),
    ("postprocess",),
    ("split",),
)


def named_paths(recipe: Recipe) -> Iterator[tuple[Key, Path]]:
    """Yield each path that a build must read, with the key that names it."""
    for key, text in strings_in(recipe.as_json()):
        path = path_in(text)
        if path.is_absolute() and not any(key[: len(each)] == each for each in _NOT_READ):
            yield key, path


def root_of(recipe: Recipe) -> Path:
    """Return the folder in which the model loads: `model.root`, or else the recipe's folder.

    It is the working directory if the model names no Python, or the recipe comes from no file.
    """
    files = files_of(recipe) if recipe.model.names_python else []
    return recipe.model.root or (files[0].parent if files else Path.cwd())


def argument_paths(recipe: Recipe) -> Iterator[tuple[Key, Path]]:
    """Yield each string in `model.args` as a path, since the model may open it as a file."""
    root, texts = root_of(recipe), list(strings_in(recipe.model.args, ("model", "args")))
    for index, call in enumerate(recipe.model.prepare):
        texts += strings_in(call.args, ("model", "prepare", index, "args"))
    return ((key, root / text) for key, text in texts)


def keys_of_paths(recipe: Recipe) -> tuple[Key, ...]:
    """Return the recipe keys whose values are absolute paths on this machine."""
    keys = [key for key, _ in named_paths(recipe) if "args" not in key]
    if recipe.model.root:
        keys.append(ROOT)
    if recipe.builder.timing_cache:
        keys.append(("builder", "timing_cache"))
    for key, text in strings_in(recipe.as_json()):
        path = path_in(text)
        if "args" in key and path.is_absolute() and path.name and stamp(Path(*path.parts[:2])):
            keys.append(key)
    return tuple(keys)


def path_in(text: str) -> Path:
    """Return the path in a recipe value. For `file.py:name`, that is `file.py`."""
    return Path(text.rpartition(":")[0] if is_reference(text) else text)
