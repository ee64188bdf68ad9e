"""Measures the wall time that each stage of a command takes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, get_args

Stage = Literal[
    "load",
    "export",
    "passes",
    "calibration",
    "precision",
    "end to end",
    "padding",
    "plan",
    "engine",
    "repair",
    "timing",
]


@dataclass
class Laps:
    """Collects how many seconds each run of a build stage took. Several threads may add to it."""

    runs: list[tuple[Stage, float]] = field(default_factory=list)

    def totals(self) -> dict[str, float]:
        """Return the seconds of each stage that ran, in the order of a build."""
        return {
            name: round(sum(seconds), 3)
            for name in get_args(Stage)
            if (seconds := [each for stage, each in self.runs if stage == name])
        }


_laps: ContextVar[Laps | None] = ContextVar("laps", default=None)
_inner: ContextVar[list[float] | None] = ContextVar("inner", default=None)
"""The seconds of the blocks inside the running stage, which do not count as that stage's."""


@contextmanager
def recording() -> Iterator[Laps]:
    """Yield a Laps that collects the times of the build stages that run inside the block."""
    token = _laps.set(laps := Laps())
    try:
        yield laps
    finally:
        _laps.reset(token)


@contextmanager
def stage(name: Stage | None) -> Iterator[None]:
    """Time the block as the build stage `name`, and subtract that time from any enclosing stage.

    If `name` is None, the time counts for no stage.
    """
    outer, started = _inner.get(), time.perf_counter()
    inner: list[float] = []
    token = _inner.set(inner)
    try:
        yield
    finally:
        seconds = time.perf_counter() - started
        _inner.reset(token)
        if outer is not None:
            outer.append(seconds)
        if name and (laps := _laps.get()):
            laps.runs.append((name, seconds - sum(inner)))


def detach() -> None:
    """Stop subtracting this thread's stage times from the stage that started the thread.

    A background thread calls this, since it runs in parallel with that stage.
    """
    _inner.set(None)
