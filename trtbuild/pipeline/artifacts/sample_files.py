"""Lists the sample files in a recipe's `data`, and chooses the permissions for copies of them."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from trtbuild.errors import Key, RecipeError
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.accuracy import RANDOM, is_generator
from trtbuild.recipe.schema.media import Media
from trtbuild.tracking import file_reads

_OWNER = 0o600


def of_recipe(recipe: Recipe) -> dict[Key, str | Media]:
    """Return the recipe's `data` and `calibration.data` by recipe key, unless unset or `random`."""
    found = {("data",): recipe.data, ("calibration", "data"): recipe.calibration.data}
    if recipe.calibration.data == recipe.data:
        del found["calibration", "data"]
    return {key: data for key, data in found.items() if data is not None and data != RANDOM}


def path_of(data: str | Media | None) -> Path | None:
    """Return the file or folder that a recipe's `data` names, or None if it names no path."""
    return None if data in (None, RANDOM) or is_generator(data) else Path(str(data))


def listing(data: str | Media | None) -> list[Path]:
    """Return the sample files that a recipe's `data` names, ignoring other files beside them."""
    if data is None or path_of(data) is None:
        return []
    from trtbuild.data import files

    # The reader reports any error later, with its recipe key.
    with file_reads.unrecorded(), suppress(RecipeError):
        return files.of_source(data, ())
    return []


def would_list(data: str | Media | None, arrays: Path) -> bool:
    """Return whether a new .npz file at the path `arrays` would be read as a sample of `data`."""
    folder = path_of(data)
    if folder is None or isinstance(data, Media) or not folder.is_dir():
        return False
    if arrays.parent.resolve() == folder.resolve():
        return True
    is_below = arrays.resolve().is_relative_to(folder.resolve())
    return is_below and all(file.parent != folder for file in listing(data))


def permissions_of_copy(recipe: Recipe, copy: Path) -> int:
    """Return a mode for a copy of the samples that is no more permissive than the originals."""
    allowed = 0o666
    shared = set(copy.resolve().parents)  # A folder above both files protects them equally.
    group = copy.stat().st_gid
    for data in of_recipe(recipe).values():
        if is_generator(data):  # The origin of a generator's samples is unknown.
            return _OWNER
        homes = set()
        for file in listing(data):
            allowed &= _widest_mode(file, stat.S_IRGRP, stat.S_IROTH, group)
            homes.add(file.resolve().parent if file.is_symlink() else file.parent)
        real = {home.resolve() for home in homes}
        for folder in {each for home in real for each in (home, *home.parents)} - shared:
            allowed &= _widest_mode(folder, stat.S_IXGRP, stat.S_IXOTH, group)
    return allowed


def _widest_mode(path: Path, group_bit: int, others_bit: int, group: int) -> int:
    """Return the widest mode that a copy may have without letting in users whom `path` keeps out.

    `group_bit` and `others_bit` select the permission to test: read for a file, execute for a
    folder. `group` is the group id of the copy.
    """
    try:
        status = path.stat()
    except OSError:
        return _OWNER
    if status.st_mode & group_bit and status.st_mode & others_bit:
        return 0o666
    if status.st_mode & group_bit and status.st_gid == group and not _has_acl(path):
        return 0o660
    return _OWNER


def _has_acl(path: Path) -> bool:
    """Return whether a path has a POSIX ACL, in which case its group mode bits are unreliable."""
    with suppress(OSError, AttributeError):  # Only Linux has this call.
        return "system.posix_acl_access" in os.listxattr(path)
    return False
