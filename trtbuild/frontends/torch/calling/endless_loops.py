"""Stops a run of the model whose `while` on a tensor never ends, as may happen on a blank input."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from trtbuild.frontends.torch.explain.escapes import is_in_a_while

MOST_TRIPS = 20_000


@contextmanager
def stopped() -> Iterator[None]:
    """Raise an error inside the block once a `while` has read a tensor's value very many times."""
    reads = Counter[tuple[Any, int]]()

    def counting(read: Any) -> Any:
        def counted(tensor: Any) -> Any:
            frame = sys._getframe(1)
            reads[line := (frame.f_code, frame.f_lasti)] += 1
            if reads[line] % MOST_TRIPS == 0 and is_in_a_while(frame):
                raise RuntimeError(f"a loop on a tensor has not ended after {MOST_TRIPS:,} trips")
            return read(tensor)

        return counted

    with ExitStack() as patches:
        for name in ("__bool__", "__float__", "item"):
            counted = counting(getattr(torch.Tensor, name))
            patches.enter_context(mock.patch.object(torch.Tensor, name, counted))
        yield
