"""Maps folders to opaque labels, so that a manifest does not reveal absolute paths."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from trtbuild.cache.digests import of_value
from trtbuild.cache.folders import private_folder

LABEL = re.compile(r"elsewhere-[0-9a-f]{12}")


class FolderLabels:
    """Gives folders opaque labels, and keeps the mapping in this user's private cache folder."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None) -> None:
        self._cache_dir = cache_dir

    def label(self, folder: Path) -> str:
        """Return an opaque label for a folder, and remember which folder the label stands for."""
        digest = of_value(folder)[:12]
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if self.find(label := f"elsewhere-{digest}") != folder:
            (self._folder / label).write_bytes(os.fsencode(folder))
        return label

    def find(self, label: str) -> Path | None:
        """Return the folder behind a label, or None if this cache did not create the label."""
        if LABEL.fullmatch(label):
            with suppress(FileNotFoundError):
                return Path(os.fsdecode((self._folder / label).read_bytes()))
        return None

    @cached_property
    def _folder(self) -> Path:
        return private_folder(self._cache_dir) / "places"
