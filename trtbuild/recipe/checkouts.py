"""Maps a recipe's absolute paths from an earlier build to where its project folder is now."""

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
    """Return the file that a recipe was read from, followed by the files that it extends."""
    places = [recipe._places.get(()), *recipe._places.values()]
    files = (os.path.normpath(place.file) for place in places if isinstance(place, SourceLine))
    return list(map(Path, dict.fromkeys(files)))


@dataclass(frozen=True)
class Move:
    """Maps paths from where a recipe was built to where the recipe is now.

    `old` is the recipe file's path at build time, on any operating system. `new` is its path now.
    """

    old: str
    new: Path

    @classmethod
    def between(cls, old_files: Iterable[str], recipe: Recipe) -> Move:
        """Return the path mapping from an earlier build's recipe files, `old_files`, to `recipe`.

        If either recipe did not come from a file, the mapping leaves paths unchanged.
        """
        pairs = zip(old_files, files_of(recipe), strict=False)
        return cls(*next(pairs, ("/", Path("/"))))

    def find(self, old: str) -> Path:
        """Return the new location of a build-time path if something exists there, or else `old`."""
        moved = Path(self.path(old))
        return moved if moved.exists() else Path(old)

    def path(self, old: str) -> str:
        """Return where a path would be now if it had moved along with the recipe."""
        path, folder = PureWindowsPath(old), PureWindowsPath(self.old).parent
        if not path.root:
            return old
        relative = posixpath.relpath(f"/{path.as_posix()}", f"/{folder.as_posix()}")
        return os.path.normpath(self.new.parent / relative)

    def same(self, old: Any, new: Any) -> bool:
        """Return whether two recipes, as JSON, are equal apart from the moved paths."""
        if isinstance(old, dict) and isinstance(new, dict):
            return old.keys() == new.keys() and all(self.same(old[key], new[key]) for key in old)
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(map(self.same, old, new))
        return old == new or (isinstance(old, str) and self.path(old) == new)
