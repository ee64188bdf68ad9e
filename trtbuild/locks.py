"""Provides a file lock that every user of a machine can take."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    import fcntl

    with suppress(FileExistsError), path.open("xb") as created:
        os.fchmod(created.fileno(), 0o666)  # Other users must be able to open it too.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        deadline = time.monotonic() + patience_s
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"{path} was still locked after {patience_s:g} s")
            progress.step(f"waiting for another process that is {activity}")
            time.sleep(_POLL_S)
        yield
    finally:
        os.close(descriptor)
