"""Lets a dynamic size be a key of a dict or an `lru_cache` during a trace, which torch forbids.

Such a key matches no entry that was stored for a fixed size. That is right for a cache: the model
computes the value afresh, and the graph records how. It is wrong for a table of special sizes, as
in `if height in {17, 33}`. So this module finds the sizes in such tables, and the export is then
checked at those sizes.
"""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, islice
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch

from trtbuild.frontends.torch.guards.conditions import Condition

_MOST_KEYS = 64
_MOST_SIZES = 4  # This many dynamic sizes may make up one key.


@contextmanager
def allowed(report: Callable[[list[Condition]], None]) -> Iterator[None]:
    """Make symbolic sizes hashable in the model's code inside the block.

    In the trace, a lookup by such a size finds no fixed-size key. `report` is called with the
    conditions on the sizes under which the real model would find none either.
    """
    plain_hash = torch.SymInt.__hash__
    keys: dict[Hashable, list[Any]] = defaultdict(list)  # The sizes that each lookup has hashed.

    def symbolic_hash(size: Any) -> int:
        frame, expression = sys._getframe(1), size.node.expr
        if frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
            return plain_hash(size)
        if not expression.free_symbols:
            return hash(int(expression))
        sizes = keys[frame.f_code, frame.f_lasti]
        if expression not in sizes:
            sizes.append(expression)
            for count in range(1, min(len(sizes), _MOST_SIZES) + 1):
                report(_misses(sizes[-count:], frame))
        # Another trace may use the same symbols, and must not find this one's entries.
        return hash((size.node.shape_env, expression))

    with mock.patch.object(torch.SymInt, "__hash__", symbolic_hash):
        yield


def _misses(sizes: Sequence[Any], frame: FrameType) -> list[Condition]:
    """Return the conditions under which a key made of `sizes` is in no dict or set of `frame`.

    `sizes` are sympy expressions, and `frame` is the stack frame of the function that looks the key
    up.
    """
    keys = dict.fromkeys(
        chosen
        for table in _tables(frame)
        for key in table
        for chosen in combinations(_integers(key), len(sizes))
    )
    return [sympy.Or(*map(sympy.Ne, sizes, key)) for key in islice(keys, _MOST_KEYS)]


def _tables(frame: FrameType) -> Iterator[Any]:
    """Yield the dicts and sets that the function at `frame` names, where a key may be looked up."""
    code = frame.f_code
    shared = [frame.f_globals.get(name) for name in code.co_names]
    owner = frame.f_locals.get("self")
    attributes = [inspect.getattr_static(owner, name, None) for name in code.co_names]
    for each in (*code.co_consts, *frame.f_locals.values(), *attributes, *shared):
        if isinstance(each, dict | set | frozenset):
            yield each


def _integers(key: Any) -> list[int]:
    parts = key if isinstance(key, tuple) else [key]
    nested = (_integers(each) if isinstance(each, tuple) else [each] for each in parts)
    return [number for each in nested for number in each if type(number) is int]
