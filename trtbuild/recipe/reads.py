"""Finds out which files a piece of work reads, so that a cache knows what the result rests on."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

Stamp = tuple[int, ...] | None
_recorded: ContextVar[dict[str, Stamp] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording() -> Iterator[dict[str, Stamp]]:
    """Yield the files and folders read meanwhile, each with its stamp at the first read."""
    _install_hook()
    found: dict[str, Stamp] = {}
    token = _recorded.set(found)
    try:
        yield found
    finally:
        _recorded.reset(token)


def note(path: str | os.PathLike[str]) -> None:
    """Record a read. Python's own need no call; those of native code do."""
    found, name = _recorded.get(), os.path.abspath(path)  # noqa: PTH100 (called for every open)
    if found is not None and name not in found:
        found[name] = stamp(name)


def stamp(path: str | Path) -> Stamp:
    """Changes whenever the file does. None if there is no such file."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        is_read = not arguments[2] & (os.O_WRONLY | os.O_RDWR)
    elif event in ("os.listdir", "os.scandir"):  # an import lists every folder on sys.path
        is_read = "importlib" not in sys._getframe(1).f_code.co_filename
    else:
        return
    if is_read and _recorded.get() is not None and isinstance(arguments[0], str | os.PathLike):
        note(arguments[0])
