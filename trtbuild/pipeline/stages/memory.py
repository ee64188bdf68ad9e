"""Tells Python's garbage collector when a sweep is worth its time."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from trtbuild.records.manifest import File

_WORTH_COLLECTING = 1 << 26


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Importing torch and tracing make millions of lasting objects, which each sweep visits."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def freeze_survivors(exported: Mapping[str, File], until: ExitStack) -> None:
    """Free the source model, and keep later sweeps from visiting the objects of torch's modules."""
    free_weights_of(exported)
    if not gc.get_freeze_count():  # Otherwise the caller's program manages this itself.
        gc.freeze()
        until.callback(gc.unfreeze)


def free_weights_of(files: Mapping[str, File]) -> None:
    """Models and graphs have cycles, so they hold their weights until a full collection."""
    if sum(file.bytes for file in files.values()) > _WORTH_COLLECTING:
        gc.collect()
