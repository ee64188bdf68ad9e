"""Picks the CUDA runtime library that Polygraphy loads.

An environment often has two. TensorRT's `-cu12` wheels install the CUDA 12 runtime, and torch
installs the CUDA 13 runtime, which does not start on a CUDA 12 driver.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from trtbuild.errors import MachineError

_LIBRARY = "cudart64_*.dll" if os.name == "nt" else "libcudart.so.*"
_SEARCH_PATH = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
_IN_WHEELS = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/*")
_IN_TOOLKITS = ("lib64", "lib", "bin", "bin/x64")


def expose_for_driver(driver_major: int) -> None:
    """Put a CUDA runtime that the driver supports first on the library search path."""
    if folder := folder_for_driver(_folders(), driver_major):
        rest = os.environ.get(_SEARCH_PATH, "")
        os.environ[_SEARCH_PATH] = os.pathsep.join([str(folder), rest])


def folder_for_driver(folders: Iterable[Path], driver_major: int) -> Path | None:
    """Return the folder with the newest CUDA runtime that the driver supports, if any has one."""
    found: dict[int, Path] = {}
    for folder in folders:
        for library in folder.glob(_LIBRARY):
            if major := re.search(r"(?:\.so\.|64_)(\d\d)", library.name):
                found.setdefault(int(major[1]), folder)
    usable = [major for major in found if major <= driver_major]
    if found and not usable:
        raise MachineError(
            f"this machine's driver supports CUDA {driver_major}, but the oldest installed "
            f"CUDA runtime is {min(found)}, in {found[min(found)]}",
            fix=f"pip install nvidia-cuda-runtime-cu{driver_major}, or update the driver",
        )
    return found[max(usable)] if usable else None


def _folders() -> list[Path]:
    wheels = [each for entry in sys.path for glob in _IN_WHEELS for each in Path(entry).glob(glob)]
    searched = filter(None, os.environ.get(_SEARCH_PATH, "").split(os.pathsep))
    roots = [os.environ.get(name) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")]
    roots += ["/usr/local/cuda"]
    toolkits = [Path(root, inner) for root in roots if root for inner in _IN_TOOLKITS]
    return [*wheels, *map(Path, searched), *toolkits, *Path("/usr/lib").glob("*-linux-gnu")]
