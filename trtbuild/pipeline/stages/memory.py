"""Tunes Python's garbage collector, to free large weights early and avoid slow, useless scans."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from trtbuild.records.manifest import File

_WORTH_COLLECTING = 1 << 26


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Make the garbage collector run less often inside the block.

    Importing torch and tracing a model create millions of long-lived objects, and scanning them
    over and over is slow.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def freeze_survivors(exported: Mapping[str, File], until: ExitStack) -> None:
    """Free the source model's weights, and exempt all remaining objects from garbage collection.

    This speeds up later collections. The exemption ends when the stack `until` is closed.
    """
    free_weights_of(exported)
    if not gc.get_freeze_count():  # Otherwise the caller's program manages this itself.
        gc.freeze()
        until.callback(gc.unfreeze)


def free_weights_of(files: Mapping[str, File]) -> None:
    """Run the garbage collector if a model's `files` are large, to free its weights from memory.

    Models and graphs have reference cycles, so dropping them does not free their weights.
    """
    if sum(file.bytes for file in files.values()) > _WORTH_COLLECTING:
        gc.collect()
