"""Records which files are read while a block of code runs, and whose code read each file.

The cache uses this to find a result's source files, and `trtbuild.writing` to protect them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from trtbuild.tracking.installed import PACKAGE, is_library, library_folders

Stamp = tuple[int, ...] | None


class Recording(dict[str, Stamp]):
    """Maps each file or folder that was read to its `stamp` at the time of the first read."""

    def __init__(self) -> None:
        super().__init__()
        self.declared: set[str] = set()
        """The paths that a loader declared with `note`, or that the user's code opened."""


_active: ContextVar[tuple[Recording, ...]] = ContextVar("recordings", default=())


@contextmanager
def recording() -> Iterator[Recording]:
    """Record the reads inside the block. If recordings nest, each one sees the inner reads."""
    _install_hook()
    found = Recording()
    with _recording_to((*_active.get(), found)):
        yield found


@contextmanager
def unrecorded() -> Iterator[None]:
    """Stop recording inside the block, for reads that are only trtbuild's bookkeeping."""
    with _recording_to(()):
        yield


def note(path: str | os.PathLike[str], *, declared: bool = True) -> None:
    """Record a read of `path`, and by default declare the file as a source of the running stage."""
    name = os.path.abspath(path)  # noqa: PTH100 (called for every open)
    for found in _active.get():
        if name not in found:
            found[name] = stamp(name)
        if declared:
            found.declared.add(name)


def stamp(path: str | Path) -> Stamp:
    """Return a value that changes whenever the file does, or None if there is no such file."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@contextmanager
def _recording_to(recordings: tuple[Recording, ...]) -> Iterator[None]:
    token = _active.set(recordings)
    try:
        yield
    finally:
        _active.reset(token)


@cache
def _install_hook() -> None:
    library_folders()  # Cache this now: it opens files, which the hook itself must not do.
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Handle a Python audit event, and record it if it reads a file or lists a folder."""
    if event not in ("open", "os.listdir", "os.scandir") or not _active.get():
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT):
        return
    if not isinstance(arguments[0], str | os.PathLike):
        return
    path = os.path.abspath(arguments[0])  # noqa: PTH100
    if (reader := _reader_of(sys._getframe(1))) != "python" and not _is_from_the_kernel(path):
        note(path, declared=reader == "user" and not is_library(path))


def _reader_of(frame: FrameType | None) -> str:
    """Return who caused a read: `user`, `trtbuild` or `python`.

    The innermost frame outside installed libraries decides. `python` covers imports, the files that
    a library reads while it is imported, and the source lines of tracebacks.
    """
    while frame:
        file = frame.f_code.co_filename
        if "importlib._bootstrap" in file or file.endswith("linecache.py"):
            return "python"
        if file.startswith(f"{PACKAGE}{os.sep}"):
            break
        if not is_library(file):
            return "user"
        frame = frame.f_back
    return "trtbuild"


def _is_from_the_kernel(path: str) -> bool:
    """Return whether a file is on procfs or sysfs, where contents change all the time."""
    try:
        return Path(path).stat().st_dev in _kernel_devices()
    except (OSError, ValueError):
        return False


@cache
def _kernel_devices() -> set[int]:
    return {folder.stat().st_dev for folder in (Path("/proc"), Path("/sys")) if folder.is_mount()}
