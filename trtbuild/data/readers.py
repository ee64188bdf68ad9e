"""Reads samples from files and generators, one at a time."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild import usercode
from trtbuild.data import Arrays
from trtbuild.errors import RecipeError, first_line
from trtbuild.recipe.fields import is_reference

_KEY = ("data",)


def read(source: str, names: Sequence[str]) -> Iterator[tuple[str, Arrays]]:
    """Each sample of a recipe's `data`, with a label that says where it is from."""
    if is_reference(source):
        yield from _from_generator(source, names)
        return
    for file in _files(Path(source)):
        yield str(file), _named(_load(file), names, str(file))


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise RecipeError(f"there is no file or folder {path}", key=_KEY)
    visible = (file for file in path.iterdir() if not file.name.startswith("."))
    return sorted(file for file in visible if file.suffix.lower() in (".npy", ".npz"))


def _load(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise RecipeError(
            f"{file} is not a .npy or .npz file of plain arrays: {first_line(error)}", key=_KEY
        ) from error


def _from_generator(reference: str, names: Sequence[str]) -> Iterator[tuple[str, Arrays]]:
    with (
        usercode.imported(reference, _KEY) as generator,
        usercode.blaming_user(f"reading samples from {reference}", _KEY),
    ):
        for index, item in enumerate(generator() if callable(generator) else generator):
            label = f"sample {index} of {reference}"
            yield label, _named(item, names, label)


def _named(item: Any, names: Sequence[str], label: str) -> Arrays:
    if not isinstance(item, Mapping):
        arrays = item if isinstance(item, tuple | list) else [item]
        if len(arrays) != len(names):
            raise RecipeError(
                f"{label} holds {len(arrays)} unnamed array(s) for {len(names)} inputs",
                fix=f"give each array its input's name: {', '.join(names)}",
                key=_KEY,
            )
        item = dict(zip(names, arrays, strict=True))
    return {name: np.asarray(value) for name, value in item.items()}
