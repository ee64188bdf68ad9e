"""Records which files a piece of work reads, and who asked for each.

The cache learns from this what a result rests on, and `trtbuild.writing` what must not be replaced.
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
    """The files and folders that were read, each with its stamp at the first read."""

    def __init__(self) -> None:
        super().__init__()
        self.declared: set[str] = set()
        """Those that a loader declared with `note`, or that the user's own code opened."""


_active: ContextVar[tuple[Recording, ...]] = ContextVar("recordings", default=())


@contextmanager
def recording() -> Iterator[Recording]:
    """Record reads. Recordings nest, and the outer one sees all that the inner one does."""
    _install_hook()
    found = Recording()
    with _recording_to((*_active.get(), found)):
        yield found


@contextmanager
def unrecorded() -> Iterator[None]:
    """Hide bookkeeping, such as a look at the file that is about to be replaced."""
    with _recording_to(()):
        yield


def note(path: str | os.PathLike[str], *, declared: bool = True) -> None:
    """Declare a file as a source of the work in progress, wherever it lies and whoever opens it."""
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
    library_folders()  # finding them opens files, which the hook itself must not do
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir") or not _active.get():
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT):
        return
    if not isinstance(arguments[0], str | os.PathLike):
        return
    path = os.path.abspath(arguments[0])  # noqa: PTH100
    if (asker := _asker(sys._getframe(1))) != "python" and not _is_from_the_kernel(path):
        note(path, declared=asker == "user" and not is_library(path))


def _asker(frame: FrameType | None) -> str:
    """Name who asked for a read, from the innermost frame that is not a library's.

    `python` stands for imports, all that a library reads while it is imported, and the source
    lines of tracebacks.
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
    """Whether a file is on procfs or sysfs, whose files describe the machine and keep changing."""
    try:
        return Path(path).stat().st_dev in _kernel_devices()
    except (OSError, ValueError):
        return False


@cache
def _kernel_devices() -> set[int]:
    return {folder.stat().st_dev for folder in (Path("/proc"), Path("/sys")) if folder.is_mount()}
