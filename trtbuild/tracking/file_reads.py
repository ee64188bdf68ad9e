"""Records which files are read while a block of code runs, and whose code read each file.

The build cache uses this to learn which files a cached result depends on. `trtbuild.writing` uses
it to avoid overwriting a file that the build reads.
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
    """Maps the path of each file or folder that was read to its `stamp` (size, times and inode).

    The stamp is taken at the first read, so that later changes can be detected.
    """

    def __init__(self) -> None:
        super().__init__()
        self.declared: set[str] = set()
        """The paths that a loader declared with `note`, or that the user's code opened."""


_active: ContextVar[tuple[Recording, ...]] = ContextVar("recordings", default=())


@contextmanager
def recording() -> Iterator[Recording]:
    """Record which files are read inside the `with` block, and yield that `Recording`.

    If these blocks are nested, a read is added to every enclosing recording.
    """
    _install_hook()
    found = Recording()
    with _recording_to((*_active.get(), found)):
        yield found


@contextmanager
def unrecorded() -> Iterator[None]:
    """Pause the recording of file reads, for files that the build's result does not depend on."""
    with _recording_to(()):
        yield


def note(path: str | os.PathLike[str], *, declared: bool = True) -> None:
    """Add `path` to every active recording of file reads.

    With `declared`, the path is also marked as one of the user's input files, such as a checkpoint,
    as opposed to a file that a library happened to open.
    """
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
    """Return whose code opened a file, given the call stack: `user`, `trtbuild` or `python`.

    Frames in third-party libraries are skipped, so a library's read counts as its caller's.
    `python` stands for reads made during an import, or to show the source lines of a traceback.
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
