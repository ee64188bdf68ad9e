"""Lets long-running code report its progress to a listener, such as the terminal's status line."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, int, int], None]
"""A callback that takes the activity, the steps done and the total steps (0 if unknown)."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def step(activity: str, done: int = 0, total: int = 0) -> None:
    if listener := _listener.get():
        listener(activity, done, total)


def track(activity: str, items: Sequence[T]) -> Iterator[T]:
    """Yield the items, and report each one as a step of `activity`."""
    for done, item in enumerate(items):
        step(activity, done, len(items))
        yield item


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Put `label` in front of every activity that is reported inside the block."""
    outer = _listener.get() or (lambda *_: None)
    with listening(lambda activity, done, total: outer(f"{label}: {activity}", done, total)):
        yield


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send all progress reports to `listener` inside the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
