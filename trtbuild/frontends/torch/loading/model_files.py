"""Holds the checks and errors that all loaders of model files share."""

from __future__ import annotations

from pathlib import Path

from trtbuild.errors import Key, RecipeError
from trtbuild.tracking import file_reads


def require_file(path: Path, key: Key) -> None:
    """Raise if the file is missing, and otherwise record it as a source of the build."""
    if not path.is_file():
        raise RecipeError(f"there is no file {path}", fix="check the path", key=key)
    file_reads.note(path)


def needs_unpickle(what: str, key: Key) -> RecipeError:
    """Return the error for a file that runs code when it is loaded."""
    return RecipeError(what, fix="if you trust it, add `unpickle: true` under `model`", key=key)
