"""Stops a run of the model whose `while` on a tensor never ends, as may happen on a blank input."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from trtbuild.frontends.torch.explain.escapes import is_in_a_while

_MOST_TRIPS = 20_000
_TRIPS_BETWEEN_CHECKS = 1000  # Finding out whether a line is inside a `while` is slow.
_MOST_SECONDS = 30


class EndlessLoop(Exception):
    """Raised in the model's code when one of its loops seems never to end."""


@contextmanager
def stopped() -> Iterator[None]:
    """Raise EndlessLoop inside the block once a `while` has read a tensor very many times."""
    reads, deadline = Counter[tuple[Any, int]](), time.monotonic() + _MOST_SECONDS

    def counting(read: Any) -> Any:
        def counted(tensor: Any) -> Any:
            frame = sys._getframe(1)
            reads[line := (frame.f_code, frame.f_lasti)] += 1
            is_long = reads[line] >= _MOST_TRIPS or time.monotonic() > deadline
            if is_long and reads[line] % _TRIPS_BETWEEN_CHECKS == 0 and is_in_a_while(frame):
                place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise EndlessLoop(f"the loop at {place} has not ended after {reads[line]:,} trips")
            return read(tensor)

        return counted

    with ExitStack() as patches:
        for name in ("__bool__", "__float__", "item"):
            counted = counting(getattr(torch.Tensor, name))
            patches.enter_context(mock.patch.object(torch.Tensor, name, counted))
        yield
