"""How long work tells whoever is watching what it is doing, without knowing who that is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, int, int], None]
"""Takes the activity, the steps done and the steps in all (0 when that is unknown)."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def step(activity: str, done: int = 0, total: int = 0) -> None:
    if listener := _listener.get():
        listener(activity, done, total)


def track(activity: str, items: Sequence[T]) -> Iterator[T]:
    for done, item in enumerate(items):
        step(activity, done, len(items))
        yield item


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
