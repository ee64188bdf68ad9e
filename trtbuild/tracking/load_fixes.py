"""Suggests the recipe line that would work, when the user's Python fails to load."""

from __future__ import annotations

import os
import traceback
from pathlib import Path

from trtbuild.errors import suggest
from trtbuild.tracking import file_reads
from trtbuild.tracking.installed import is_library

_LEVELS = 4  # A repository's top folder is looked for this far above a file that failed.


def fix_for(error: BaseException, root: Path | None, started_in: Path) -> str | None:
    """Return advice for an exception from the user's Python, or None if its cause is unknown.

    `root` is the folder in which the model was loading, or None for code that is no model.
    `started_in` is the folder in which trtbuild was started.
    """
    if isinstance(error, SystemExit):
        return (
            "the file runs as a script when it is imported; name the file that defines the model, "
            "or put the script's part under `if __name__ == '__main__':`"
        )
    if isinstance(error, AttributeError) and "'dict' object has no attribute" in str(error):
        return (
            "for a mapping in `args` that the code reads by attribute, name its class, as in "
            "`{_target_: argparse.Namespace, KEY: VALUE}`"
        )
    frames = traceback.extract_tb(error.__traceback__)
    files = [Path(each.filename) for each in reversed(frames) if not is_library(each.filename)]
    with file_reads.unrecorded():
        folders = [folder for file in files for folder in file.parents[:_LEVELS]]
        folders += [started_in, *(sorted(root.glob("*/")) if root else ())]
    if isinstance(error, ModuleNotFoundError) and error.name:
        return _for_module(error.name, folders, root)
    if root and isinstance(error, FileNotFoundError) and isinstance(error.filename, str | Path):
        found = next((each for each in folders if file_reads.stamp(each / error.filename)), None)
        if found:
            return f"the file is in another folder than the model loads in; {_root_line(found)}"
        return "check the path: a relative one starts from `model.root`, or the recipe's folder"
    if root and isinstance(error, ImportError) and "relative import" in str(error):
        return "name the top folder of the repository under `model`, as `root: FOLDER`"
    return None


def for_file(file: Path) -> str:
    """Return advice for a Python file that does not exist."""
    with file_reads.unrecorded():
        names = sorted(each.name for each in file.parent.glob("*.py"))
    return suggest(file.name, names) if names else "check the path, which starts from the recipe"


def _for_module(name: str, folders: list[Path], root: Path | None) -> str:
    paths = [Path(*name.split(".")), Path(*name.split(".")).with_suffix(".py")]
    holders = (each for each in folders if any(file_reads.stamp(each / path) for path in paths))
    if root and (found := next((each for each in holders if each != root), None)):
        return f"`{name}` is in another folder than the model loads in; {_root_line(found)}"
    install = f"install the package that provides `{name}`"
    return f"{install}, or name the folder that holds it with `model.root`" if root else install


def _root_line(folder: Path) -> str:
    return f"under `model`, write `root: {Path(os.path.normpath(folder)).as_posix()}`"
