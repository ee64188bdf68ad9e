"""Locks by which processes take turns at timing."""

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
            held.enter_context(locked(path, activity, patience_s))
        except OSError as error:  # TimeoutError is one
            logger.warning("another process may be %s at the same time: %s", activity, error)
        yield
