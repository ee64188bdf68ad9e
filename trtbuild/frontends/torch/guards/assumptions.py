"""Lets trtbuild's rewrite of a torch op state what it assumes about sizes, to have that tested.

`torch._check` is no substitute: it would put the condition into the graph, and it fails on some
conditions that involve floats.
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
