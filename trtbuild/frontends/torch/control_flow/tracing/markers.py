"""Adds the placeholder ONNX nodes that show `folding.py` where a branch or a loop is.

Each has the attribute `region`, a number that the nodes of one branch or loop share.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

DOMAIN = "trtbuild"
MERGE, TRIP_START, TRIP_END = "Merge", "TripStart", "TripEnd"


def merge(region: int, condition: Any, one: Any, other: Any, shape: Sequence[Any]) -> Any:
    """Return `one` if the condition holds, and else `other`."""
    inputs, attributes = [condition, one, other], {"region": region}
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{MERGE}", inputs, attributes, dtype=one.dtype, shape=shape, version=1
    )


def trip_start(region: int, slot: int, initial: Any) -> Any:
    """Return the value that a loop's variable has when a trip starts."""
    attributes, dtype, shape = {"region": region, "slot": slot}, initial.dtype, initial.shape
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{TRIP_START}", [initial], attributes, dtype=dtype, shape=shape, version=1
    )


def trip_end(
    region: int, count: Any, starts: Sequence[Any], ends: Sequence[Any], rows: Sequence[Any]
) -> list[Any]:
    """Return the last value of each variable, and then each of `rows` stacked over all trips.

    `starts` and `ends` are the variables before and after one trip. The first is the index of the
    trip. If `count` is None, the second says whether there is another trip.
    """
    limit = None if count is None else torch.scalar_tensor(count, dtype=torch.int64)
    results = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{TRIP_END}",
        [limit, *starts, *ends, *rows],
        {"region": region, "variables": len(starts)},
        dtypes=[each.dtype for each in (*starts, *rows)],
        shapes=[*(each.shape for each in starts), *([count, *each.shape] for each in rows)],
        version=1,
    )
    return list(results)
