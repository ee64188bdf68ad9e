"""Collects what a translation or a converted branch assumes about sizes, to have that tested.

`torch._check` is no substitute: it would put the condition into the graph, and it fails on some
conditions that involve floats.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import sympy
import torch

_collected: ContextVar[list[Any]] = ContextVar("assumptions")


def assume(condition: Any) -> None:
    """Have the export checked at a shape where `condition` is false, if the profiles have one.

    `condition` is a `torch.SymBool` or a sympy expression. A plain bool has nothing to check.
    """
    if isinstance(condition, torch.SymBool):
        condition = condition.node.expr
    if isinstance(condition, sympy.Basic):
        _collected.get([]).append(condition)


@contextmanager
def collected_in(conditions: list[Any]) -> Iterator[None]:
    """Append each assumption made inside the block to `conditions`, as a sympy expression."""
    token = _collected.set(conditions)
    try:
        yield
    finally:
        _collected.reset(token)
