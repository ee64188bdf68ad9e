"""Measures how much two arrays differ. The limits on these measures are set elsewhere."""

from __future__ import annotations

import numpy as np

from trtbuild.data import Array
from trtbuild.data.arrays import other_axes

_NEGLIGIBLE = 1e-4  # Values below this fraction of the output's scale may underflow in fp16.
_CHANNEL_SAMPLE = 8  # A channel with fewer elements may be near zero by chance.


def relative_error(actual: Array, expected: Array) -> float:
    """Return the relative L2 error, or the absolute one if the reference is all zeros."""
    return _norm(actual - expected) / (_norm(expected) or 1.0)


def mismatch_fraction(actual: Array, expected: Array) -> float:
    return int(np.count_nonzero(actual != expected)) / max(expected.size, 1)


def cosine(actual: Array, expected: Array, axis: int) -> float:
    """Return the mean cosine similarity of the vectors along `axis`. Two zero vectors score 1."""
    one, other = (np.linalg.norm(array, axis=axis) for array in (actual, expected))
    both_zero = np.array((one == 0) & (other == 0), float)
    dot = (actual * expected).sum(axis)
    return float(np.divide(dot, one * other, out=both_zero, where=one * other > 0).mean())


def channel_errors(actual: Array, expected: Array, axis: int) -> Array:
    """Return the relative L2 error of each slice along `axis`.

    A tiny or very short slice is measured against the scale of the whole output instead.
    """
    others = other_axes(expected.ndim, axis)
    energy, error = np.square(expected).mean(others), np.square(actual - expected).mean(others)
    floor = _NEGLIGIBLE**2 if expected.size >= _CHANNEL_SAMPLE * energy.size else 1
    return np.sqrt(error / np.maximum(energy, floor * energy.mean() or 1.0))


def keeps_best_class(actual: Array, expected: Array, k: int, axis: int) -> Array:
    """Mark the rows in which the top class of `expected` is among the top k of `actual`.

    A class with an equal score in `actual` ranks ahead, unless it is tied in `expected` too.
    """
    actual, is_best = actual.astype(float), expected == expected.max(axis, keepdims=True)
    best = np.where(is_best, actual, -np.inf).max(axis, keepdims=True)
    return np.asarray(((actual >= best) & ~is_best).sum(axis) < k)


def top_1_gaps(actual: Array, expected: Array, axis: int) -> Array:
    """Return per row the gap in `expected` between its top class and the class `actual` picks."""
    chosen = np.take_along_axis(expected, actual.argmax(axis, keepdims=True), axis).squeeze(axis)
    best = expected.max(axis)
    return np.subtract(best, chosen, where=best != chosen, out=np.zeros(best.shape), dtype=float)


def class_errors(actual: Array, expected: Array) -> tuple[Array, Array, Array]:
    """Compare two arrays of class labels, and return three arrays with one item per wrong class.

    They hold the class, its number of wrong elements, and its number of elements in `expected`.
    """
    wrong = actual != expected
    missed, spurious = expected[wrong], actual[wrong].astype(expected.dtype)
    classes = np.union1d(missed, spurious)

    def count(values: Array) -> Array:
        places = np.searchsorted(classes, values[np.isin(values, classes)])
        return np.bincount(places, minlength=len(classes))

    return classes, np.maximum(count(missed), count(spurious)), count(expected)


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array.ravel()))
