"""Hashes files, values and the installed software."""

from __future__ import annotations

import hashlib
import json
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic_core import to_json

import trtbuild
from trtbuild.tracking import file_reads

_MEMOIZE_FROM_BYTES = 1 << 20


def of_value(value: Any) -> str:
    # Keys are not sorted: the order of a recipe's inputs is the order of the plan's.
    return hashlib.sha256(to_json(value, fallback=str)).hexdigest()


@cache
def of_software() -> str:
    """Hash the Python version, every installed package's version, and trtbuild's source code."""
    packages = {info.name for folder in sys.path for info in Path(folder).glob("*.dist-info")}
    sources = sorted(Path(trtbuild.__file__).parent.rglob("*.py"))
    return of_value([sys.version, sorted(packages), [hash_file(file) for file in sources]])


class Digests:
    """Hashes files, and reuses a large file's hash until its size, times or inode change."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def of(self, path: Path) -> str | None:
        """Return a file's SHA-256, a hash of a folder's visible file names, or None if missing."""
        file_reads.note(path, declared=False)
        with file_reads.unrecorded():
            return self._of(path)

    def _of(self, path: Path) -> str | None:
        if path.is_dir():
            visible = (entry for entry in path.iterdir() if not entry.name.startswith("."))
            return of_value(sorted(entry.name for entry in visible if not entry.is_dir()))
        stamp = file_reads.stamp(path)
        if stamp is None or not path.is_file():
            return None
        if stamp[0] < _MEMOIZE_FROM_BYTES:
            return hash_file(path)
        with suppress(OSError, ValueError, TypeError):
            _, known, digest = json.loads(self._memo(path).read_bytes())
            if tuple(known) == stamp:
                return str(digest)
        digest = hash_file(path)
        self.remember(path, digest, stamp)
        return digest

    def remember(self, path: Path, digest: str, stamp: file_reads.Stamp) -> None:
        """Store a file's hash, for reuse while its `stamp` (size, times and inode) is unchanged."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.folder / uuid.uuid4().hex
        draft.write_text(json.dumps([str(path.absolute()), stamp, digest]), encoding="utf-8")
        draft.replace(self._memo(path))

    def forget_missing(self) -> None:
        """Delete the stored hashes of files that no longer exist."""
        for memo in self.folder.glob("*.json"):
            with suppress(OSError, ValueError, TypeError):
                if not Path(json.loads(memo.read_bytes())[0]).exists():
                    memo.unlink()

    def _memo(self, path: Path) -> Path:
        return self.folder / f"{of_value(path.absolute())}.json"


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
