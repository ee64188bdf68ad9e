"""Repeats a call on the GPU, to catch a plan whose kernels race and are wrong only now and then."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from trtbuild.data import Arrays

_MOST_CALLS = 100


def extremes(call: Callable[[], Arrays], seconds: float) -> list[Arrays]:
    """Return a call's result, and the one furthest from it if repeating the call gives others."""
    first, deadline = call(), time.monotonic() + seconds
    furthest, largest = [], 0.0
    for _ in range(_MOST_CALLS - 1):
        if time.monotonic() > deadline:
            break
        if (distance := _distance(result := call(), first)) > largest:
            furthest, largest = [result], distance
    return [first, *furthest]


def _distance(one: Arrays, other: Arrays) -> float:
    """Return the largest difference, relative to its output's largest value."""
    largest = 0.0
    for name, values in one.items():
        if values.shape != other[name].shape:
            return np.inf
        if values.tobytes() != other[name].tobytes():
            with np.errstate(all="ignore"):
                a, b = (each.astype(np.float64) for each in (values, other[name]))
                differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
                scale = np.abs(b).max(where=np.isfinite(b), initial=0) or 1
                gap = np.abs(a - b).max(where=differs, initial=0) / scale
            largest = max(largest, np.inf if np.isnan(gap) else gap)
    return largest
