"""Refuses a command that would write over a file that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trtbuild.errors import Key, RecipeError, TrtbuildError
from trtbuild.recipe import Recipe
from trtbuild.recipe.accuracy import RANDOM
from trtbuild.recipe.moving import files_of
from trtbuild.recipe.paths import argument_paths, named_paths
from trtbuild.recipe.validation import dotted

ANOTHER_PLACE = "choose another `--out` or `name`"
Identity = tuple[int, int]


class Read(NamedTuple):
    path: Path
    role: str
    """Completes the sentence "The file is ..."."""
    key: Key = ()


def identity(path: Path) -> Identity | None:
    """The same for every spelling of a file, and every link to it. None unless it is a file."""
    with suppress(OSError, ValueError):
        if path.is_file():
            return (status := path.stat()).st_dev, status.st_ino
    return None


def refuse_overwriting(written: Iterable[Path], reads: Iterable[Read], fix: str) -> None:
    """`reads` is not consumed unless one of the files to be written exists."""
    existing = {found: path for path in written if (found := identity(path))}
    for read in reads if existing else ():
        if (found := identity(read.path)) in existing:
            raise RecipeError(
                f"writing {existing[found]} would overwrite {read.path}, which is {read.role}",
                fix=fix,
                key=read.key,
            )


def files_written(recipe: Recipe, out: Path, *, plan: bool) -> list[Path]:
    """What an export or a build writes, but for NAME.onnx.data, which depends on the model."""
    suffixes = ["json", "onnx"]
    suffixes += ["npz"] if recipe.data not in (None, RANDOM) else []
    suffixes += ["ranges"] if recipe.precision in ("int8", "fp8") else []
    suffixes += ["plan"] if plan else []
    return [out / f"{recipe.name}.{suffix}" for suffix in suffixes]


def files_read(recipe: Recipe, *, external_data: bool = True) -> Iterator[Read]:
    """What is known to be read before the model is loaded. Finding external data takes a parse."""
    yield from (Read(file, "a recipe") for file in files_of(recipe))
    for key, path in named_paths(recipe):
        role = f"`{dotted(key)}` of `{recipe.name}`"
        yield Read(path, role, key)
        yield from (Read(file, f"part of {role}", key) for file in _files_in(path, key))
    for key, path in argument_paths(recipe):
        yield Read(path, f"`{dotted(key)}` of `{recipe.name}`", key)
    if recipe.model.onnx and external_data:
        yield from weights_beside(recipe.model.onnx)


def weights_beside(model: Path) -> Iterator[Read]:
    from trtbuild.graph.outline import read_outline

    with suppress(TrtbuildError):  # the export says what is wrong with the file
        for name in read_outline(model).external_files:
            yield Read(model.parent / name, f"the external data of {model}", ("model", "onnx"))


def _files_in(folder: Path, key: Key) -> Iterable[Path]:
    if key[0] == "model":
        return folder.glob("*")
    if key[-1] != "images":
        return (file for file in folder.glob("*") if file.suffix.lower() in (".npy", ".npz"))

    from PIL import Image

    pictures = Image.registered_extensions()
    return (file for file in folder.rglob("*") if file.suffix.lower() in pictures)
