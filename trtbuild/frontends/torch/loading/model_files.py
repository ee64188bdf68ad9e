"""Holds the checks and errors that all loaders of model files share."""

from __future__ import annotations

from pathlib import Path

from trtbuild.errors import Key, RecipeError
from trtbuild.tracking import file_reads


def require_file(path: Path, key: Key) -> None:
    """Raise RecipeError if `path` is missing; otherwise record it as a dependency of the build."""
    if not path.is_file():
        raise RecipeError(f"there is no file {path}", fix="check the path", key=key)
    file_reads.note(path)


def needs_unpickle(what: str, key: Key) -> RecipeError:
    """Return the error that asks for `unpickle: true`, for a file that runs code when loaded."""
    return RecipeError(what, fix="if you trust it, add `unpickle: true` under `model`", key=key)
