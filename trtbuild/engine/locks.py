"""Provides file locks that keep two processes from timing kernels on one GPU at once."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from trtbuild.engine.gpu import uuid_of
from trtbuild.locks import LONGEST_WAIT_S, locked

logger = logging.getLogger(__name__)


def timing_lock(index: int) -> AbstractContextManager[None]:
    """Return the lock that a process holds while it measures time on GPU `index`."""
    path = Path(tempfile.gettempdir(), f"trtbuild-gpu-{uuid_of(index)}.lock")
    return taking_turns(path, "timing on this GPU")


@contextmanager
def taking_turns(path: Path, activity: str, timeout_s: float = LONGEST_WAIT_S) -> Iterator[None]:
    """Hold the lock at `path`, or log a warning and continue if it cannot be taken.

    The lock only keeps timings accurate. A lock file that belongs to another user, or that a
    suspended process holds, must therefore not fail the build.
    """
    with ExitStack() as held:
        try:
            held.enter_context(locked(path, activity, timeout_s))
        except OSError as error:  # This includes TimeoutError.
            logger.warning("another process may be %s at the same time: %s", activity, error)
        yield
