"""Finds the files and folders that a recipe names."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from trtbuild.errors import Key
from trtbuild.recipe.checkouts import files_of
from trtbuild.recipe.key_paths import is_argument, strings_in
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.recipe.schema.root import Recipe
from trtbuild.tracking.file_reads import stamp
from trtbuild.tracking.program import Program

ROOT, PROGRAM = ("model", "root"), ("model", "program")
# These keys name no input file: a build creates the timing cache, `root` may hold the outputs too,
# and the rest hold free text, such as node names, which often start with a slash.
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
    ("passes", "only"),
)


def named_paths(recipe: Recipe) -> Iterator[tuple[Key, Path]]:
    """Yield each path that a build must read, with the key that names it."""
    for key, text in strings_in(recipe.as_json()):
        path = path_in(text)
        is_for_the_program = key[:2] == PROGRAM and is_argument(key)
        is_read = not is_for_the_program and not any(key[: len(each)] == each for each in _NOT_READ)
        if path.is_absolute() and is_read:
            yield key, path


def root_of(recipe: Recipe) -> Path:
    """Return the folder in which the model loads: `model.root`, or else the recipe's folder.

    A program runs in its script's folder by default. The result is the working directory if the
    model names no Python, or the recipe comes from no file.
    """
    model = recipe.model
    files = files_of(recipe) if model.names_python else []
    if model.program and model.program[0] != "-m":
        files = [Path(model.program[0])]
    return model.root or (files[0].parent if files else Path.cwd())


def program_of(recipe: Recipe) -> Program | None:
    """Return the program that the recipe takes its model from, if it has one."""
    return Program(recipe.model.program, root_of(recipe)) if recipe.model.program else None


def argument_paths(recipe: Recipe) -> Iterator[tuple[Key, Path]]:
    """Yield each string in `model.args` as a path, since the model may open it as a file."""
    root, texts = root_of(recipe), list(strings_in(recipe.model.args, ("model", "args")))
    for index, call in enumerate(recipe.model.prepare):
        texts += strings_in(call.args, ("model", "prepare", index, "args"))
    texts += [((*PROGRAM, i), word) for i, word in enumerate(recipe.model.program or ()) if i]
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
        if is_argument(key) and path.is_absolute() and path.name and stamp(Path(*path.parts[:2])):
            keys.append(key)
    return tuple(keys)


def path_in(text: str) -> Path:
    """Return the path in a recipe value. For `file.py:name`, that is `file.py`."""
    return Path(text.rpartition(":")[0] if is_reference(text) else text)
