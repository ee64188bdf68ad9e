"""Provides a file lock that every user of a machine can take."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from trtbuild import progress

LONGEST_WAIT_S = 1800.0
_POLL_S = 0.05


@contextmanager
def locked(path: Path, activity: str, patience_s: float) -> Iterator[None]:
    """Hold an exclusive lock on `path`, and raise TimeoutError after waiting `patience_s` seconds.

    The `filelock` package cannot lock another user's file in a folder such as /tmp. So this calls
    flock on a read-only descriptor, which needs no ownership. Windows has no flock, but it gives
    each user a separate temporary folder, so `filelock` is used there.
    """
    if sys.platform == "win32":
        with FileLock(path, timeout=patience_s):
            yield
        return
    deadline = time.monotonic() + patience_s
    while (descriptor := _try_to_lock(path)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{path} was still locked after {patience_s:g} s")
        progress.step(f"waiting for another process that is {activity}")
        time.sleep(_POLL_S)
    try:
        yield
    finally:
        with suppress(OSError):  # Only its owner may delete a file in /tmp.
            path.unlink()
        os.close(descriptor)


def _try_to_lock(path: Path) -> int | None:
    """Return a descriptor that holds the lock, or None if another process has it."""
    import fcntl

    with suppress(FileExistsError), path.open("xb") as created:
        os.fchmod(created.fileno(), 0o666)  # Other users must be able to open it too.
    with suppress(FileNotFoundError, BlockingIOError), ExitStack() as on_failure:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder deletes the file, and a lock on a deleted file keeps nobody out.
        if os.path.samestat(os.fstat(descriptor), path.lstat()):
            on_failure.pop_all()
            return descriptor
    return None
