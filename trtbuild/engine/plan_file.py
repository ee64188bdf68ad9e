"""Reads the header of a plan file without loading TensorRT.

Some tools, such as Ultralytics, put a header in front of the plan: a little-endian 32-bit
length, then that many bytes of JSON.
"""

from __future__ import annotations

import json
import os
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from trtbuild.cache.digests import hash_file
from trtbuild.errors import RecipeError, fix_for_unreadable
from trtbuild.targets.target import Flavor

MAGIC = re.compile(rb"[a-z]trt")  # Usually ftrt. RTX and version-compatible plans have vtrt.
_LONGEST_HEADER = 1 << 24
# The fields are magic, layout, size and release, as `trtexec --getPlanVersionOnly` reads them.
_HEAD = struct.Struct("<4sI8xQ4B")


@dataclass(frozen=True)
class PlanFile:
    path: Path
    start: int
    """The offset at which the TensorRT plan begins, after any JSON header."""
    header: dict[str, Any] | None
    release: tuple[int, ...] | None
    """The TensorRT version that built the plan, or None if the file's layout is unknown."""

    @property
    def flavor(self) -> Flavor | None:
        if self.release is None:
            return None
        return "rtx" if self.release[0] < 7 else "tensorrt"

    def content(self) -> bytes:
        """Return the serialized engine, without any JSON header."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read()

    def sha256(self) -> str:
        """Return the SHA-256 of the whole file, including any JSON header.

        This is the hash that the build's manifest (NAME.json) records for the plan.
        """
        return hash_file(self.path)


def open_plan(path: Path) -> PlanFile:
    try:
        with path.open("rb") as file:
            header = _header(file)
            start, head = file.tell(), file.read(_HEAD.size)
            present = file.seek(0, os.SEEK_END) - start
    except OSError as error:
        raise RecipeError(f"cannot read the plan {path}: {error.strerror}") from error
    if len(head) < _HEAD.size or not MAGIC.match(head):
        fix = fix_for_unreadable(path) or "run `trtbuild build` again"
        raise RecipeError(f"{path} is not a TensorRT plan", fix=fix)
    _, layout, size, *release = _HEAD.unpack(head)
    plan = PlanFile(path, start, header, tuple(release) if layout == 0 and release[0] else None)
    if plan.flavor == "rtx" and present < size:
        raise RecipeError(
            f"{path} is cut short: it has {present} of its {size} bytes", fix="copy it again"
        )
    return plan


def _header(file: BinaryIO) -> dict[str, Any] | None:
    """Return the JSON header if there is one, and leave the file at the start of the plan."""
    length = int.from_bytes(file.read(4), "little")
    if length <= _LONGEST_HEADER:  # A plan's magic bytes, read as a length, exceed this limit.
        with suppress(ValueError, RecursionError):
            if isinstance(header := json.loads(file.read(length)), dict):
                return header
    file.seek(0)
    return None
