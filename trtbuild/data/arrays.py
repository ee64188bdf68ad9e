"""Provides small numpy helpers for preparing input samples and comparing outputs."""

from __future__ import annotations

import numpy as np

from trtbuild.data import Array


def collapsed(array: Array) -> Array:
    """Undo broadcasting: shrink to size 1 each axis along which the values are constant."""
    for axis in range(array.ndim):
        if array.size and (array == (first := array.take([0], axis))).all():
            array = first
    return array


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
