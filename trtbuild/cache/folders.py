"""Chooses a cache folder that belongs to the current user alone.

Cache entries hold copies of samples and executable plans, so users must never share them.
"""

from __future__ import annotations

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from trtbuild import writing

logger = logging.getLogger(__name__)
_FIX = "choose another with `--cache-dir` or TRTBUILD_CACHE_DIR"


def default_folder() -> Path:
    return Path(os.environ.get("TRTBUILD_CACHE_DIR") or platformdirs.user_cache_dir("trtbuild"))


def private_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    """Create and return the cache folder.

    If another user owns the requested folder, use a subfolder of it, or else the default folder.
    """
    folder = asked = Path(cache_dir or default_folder()).absolute()
    if hasattr(os, "geteuid") and _is_another_users(asked):
        folder = asked / f"user-{os.geteuid()}"
        if not os.access(asked, os.W_OK | os.X_OK) or _is_another_users(folder):
            folder = Path(platformdirs.user_cache_dir("trtbuild"))
            logger.warning("the cache %s belongs to another user, so %s is used", asked, folder)
    writing.require_writable(folder, "the cache folder", _FIX)
    entries = folder / "entries"
    entries.mkdir(mode=0o700, parents=True, exist_ok=True)
    if entries.stat().st_mode & 0o077:  # An existing folder may be open to other users.
        with suppress(PermissionError):  # Some file systems have no permissions.
            entries.chmod(0o700)
    return folder


def _is_another_users(folder: Path) -> bool:
    """Return whether another user owns the cache in `folder`.

    Network file systems may remap user ids, so this compares the cache's owner with the owner of a
    temporary file that it creates there.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            return (folder / "entries").stat().st_uid != os.fstat(probe.fileno()).st_uid
    except PermissionError:
        return os.path.exists(folder) and folder.stat().st_uid != os.geteuid()  # noqa: PTH110
    except OSError:  # The folder is new, or `require_writable` will report the problem.
        return False
