"""Provides small numpy helpers for preparing input samples and comparing outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from trtbuild.data import Array

_CHUNK_ELEMENTS = 1 << 18


def collapsed(array: Array) -> Array:
    """Undo broadcasting: shrink to size 1 each axis along which the values are constant."""
    for axis in range(array.ndim):
        if array.size and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def largest_magnitude(array: Array) -> float:
    """Return the largest absolute value, without a copy of the array. A NaN makes it NaN."""
    with np.errstate(invalid="ignore"):
        return float(np.maximum(float(array.max(initial=0)), -float(array.min(initial=0))))


def sum_of_squares(array: Array) -> float:
    """Return the sum of the squared values, without a temporary array.

    `np.vdot` would wake BLAS's threads, which then spin on the cores that other stages need.
    """
    return float(np.einsum("i,i", flat := array.ravel(), flat))


def chunks(shape: tuple[int, ...], whole_axis: int) -> Iterator[tuple[slice, ...]]:
    """Yield indices that cut an array into chunks which fit a CPU's cache, keeping one axis whole.

    Logits can take gigabytes, and a temporary array of that size costs more than its arithmetic.
    """
    axis = max(other_axes(len(shape), whole_axis), key=shape.__getitem__, default=None)
    if axis is None or math.prod(shape) <= _CHUNK_ELEMENTS:
        yield (slice(None),) * len(shape)
        return
    step = max(1, _CHUNK_ELEMENTS * shape[axis] // math.prod(shape))
    for start in range(0, shape[axis], step):
        cut = slice(start, start + step)
        yield tuple(cut if each == axis else slice(None) for each in range(len(shape)))


def other_axes(rank: int, axis: int) -> tuple[int, ...]:
    """Return every axis of an array of this rank except `axis`, which may be negative."""
    return tuple(other for other in range(rank) if other != axis % rank)


def wrapped(array: Array, shape: tuple[int, ...]) -> Array:
    """Crop or repeat the array along each axis to reach `shape`. An empty array gives zeros."""
    if array.size == 0:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array
