"""Locks that every user of a machine can take."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from trtbuild import progress
from trtbuild.engine.gpu import uuid_of

logger = logging.getLogger(__name__)
LONGEST_WAIT_S = 1800.0
_POLL_S = 0.05


def timing_lock(index: int) -> AbstractContextManager[None]:
    """Held by whichever process is timing something on that GPU."""
    path = Path(tempfile.gettempdir(), f"trtbuild-gpu-{uuid_of(index)}.lock")
    return taking_turns(path, "timing on this GPU")


@contextmanager
def taking_turns(path: Path, activity: str, patience_s: float = LONGEST_WAIT_S) -> Iterator[None]:
    """Wait for other processes that do `activity`, but never let one of them stop this one.

    The lock only keeps timings from disturbing each other. So if another user's file cannot be
    opened, or a suspended process holds it, the work goes on with a warning.
    """
    with ExitStack() as held:
        try:
            held.enter_context(_locked(path, activity, patience_s))
        except OSError as error:  # TimeoutError is one
            logger.warning("another process may be %s at the same time: %s", activity, error)
        yield


@contextmanager
def _locked(path: Path, activity: str, patience_s: float) -> Iterator[None]:
    """Lock a descriptor that is only open for reading, which needs no ownership of the file.

    filelock refuses a file of another user in a folder such as /tmp. Windows has no flock, and
    gives each user a temporary folder.
    """
    if sys.platform == "win32":
        with FileLock(path, timeout=patience_s):
            yield
        return
    import fcntl

    with suppress(FileExistsError), path.open("xb") as created:
        os.fchmod(created.fileno(), 0o666)  # the umask must not hide it from the next user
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
