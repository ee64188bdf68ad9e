"""Distinguishes the files of installed packages from the user's own files."""

from __future__ import annotations

import site
import sysconfig
from functools import cache
from pathlib import Path

import trtbuild

PACKAGE = Path(trtbuild.__file__).parent


@cache
def library_folders() -> tuple[Path, ...]:
    """Return the folders of trtbuild, of the installed packages and of Python itself."""
    folders = [site.getusersitepackages(), *site.getsitepackages(), sysconfig.get_path("stdlib")]
    return (PACKAGE, *map(Path, folders))


@cache
def is_library(file: str | Path) -> bool:
    """Return whether a file belongs to Python, an installed package or trtbuild."""
    path = Path(file)
    return not path.is_absolute() or any(map(path.is_relative_to, library_folders()))
