"""Lets a translation state what it assumes about sizes, so that the export check tests it.

torch's own `_check` would put the condition into the graph, and fails to for some float ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_collected: ContextVar[list[Any]] = ContextVar("assumptions")


def assume(condition: Any) -> None:
    """Have the export checked at a shape where `condition` is false, if the profiles have one."""
    if isinstance(condition, torch.SymBool):
        _collected.get([]).append(condition.node.expr)


@contextmanager
def collected_in(conditions: list[Any]) -> Iterator[None]:
    """Append each assumption made inside the block to `conditions`, as a sympy expression."""
    token = _collected.set(conditions)
    try:
        yield
    finally:
        _collected.reset(token)
