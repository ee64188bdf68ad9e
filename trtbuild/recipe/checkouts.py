"""Recognises a recipe in another checkout, where all its absolute paths differ."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from trtbuild.recipe.schema.root import Recipe
from trtbuild.recipe.yaml.document import SourceLine


def files_of(recipe: Recipe) -> list[Path]:
    """The file that a recipe was read from, then those that it extends."""
    places = [recipe._places.get(()), *recipe._places.values()]
    files = (os.path.normpath(place.file) for place in places if isinstance(place, SourceLine))
    return list(map(Path, dict.fromkeys(files)))


@dataclass(frozen=True)
class Move:
    """A recipe file's path when it was built, on any system, and its path now."""

    old: str
    new: Path

    @classmethod
    def between(cls, old_files: Iterable[str], recipe: Recipe) -> Move:
        """No move at all unless both came from files."""
        pairs = zip(old_files, files_of(recipe), strict=False)
        return cls(*next(pairs, ("/", Path("/"))))

    def find(self, old: str) -> Path:
        moved = Path(self.path(old))
        return moved if moved.exists() else Path(old)

    def path(self, old: str) -> str:
        """Where a path is now, if it moved along with the recipe."""
        path, folder = PureWindowsPath(old), PureWindowsPath(self.old).parent
        if not path.root:
            return old
        way = posixpath.relpath(f"/{path.as_posix()}", f"/{folder.as_posix()}")
        return os.path.normpath(self.new.parent / way)

    def same(self, old: Any, new: Any) -> bool:
        """Whether two recipes, as JSON, differ in nothing but this move."""
        if isinstance(old, dict) and isinstance(new, dict):
            return old.keys() == new.keys() and all(self.same(old[key], new[key]) for key in old)
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(map(self.same, old, new))
        return old == new or (isinstance(old, str) and self.path(old) == new)
