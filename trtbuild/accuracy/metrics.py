"""Measures of how two arrays differ. Nothing here decides what is too much."""

from __future__ import annotations

import numpy as np

from trtbuild.data import Array

_NEGLIGIBLE = 1e-4  # of the output's own scale; smaller values may underflow in fp16
_CHANNEL_SAMPLE = 8


def relative_error(actual: Array, expected: Array) -> float:
    """The L2 error relative to the reference, or the absolute one if the reference is zero."""
    return _norm(actual - expected) / (_norm(expected) or 1.0)


def mismatch_share(actual: Array, expected: Array) -> float:
    return int(np.count_nonzero(actual != expected)) / max(expected.size, 1)


def cosine(actual: Array, expected: Array, axis: int) -> float:
    """The mean over the vectors along an axis. Two vectors of zeros agree."""
    one, other = (np.linalg.norm(array, axis=axis) for array in (actual, expected))
    both_zero = np.array((one == 0) & (other == 0), float)
    product = (actual * expected).sum(axis)
    return float(np.divide(product, one * other, out=both_zero, where=one * other > 0).mean())


def channel_errors(actual: Array, expected: Array, axis: int) -> Array:
    """The relative error of each slice along an axis.

    A slice that is tiny, or so short that it may be near zero by chance, uses the output's scale.
    """
    others = tuple(np.delete(np.arange(expected.ndim), axis))
    energy, error = np.square(expected).mean(others), np.square(actual - expected).mean(others)
    floor = _NEGLIGIBLE**2 if expected.size >= _CHANNEL_SAMPLE * energy.size else 1
    return np.sqrt(error / np.maximum(energy, floor * energy.mean() or 1.0))


def top_k_agreement(actual: Array, expected: Array, k: int, axis: int) -> float:
    """The share of rows in which the reference's best class is among the k best.

    A class that ties with the best one counts as ahead of it, unless the reference ties too.
    """
    is_best = expected == expected.max(axis, keepdims=True)
    best = np.where(is_best, actual, -np.inf).max(axis, keepdims=True)
    return float((((actual >= best) & ~is_best).sum(axis) < k).mean())


def lost_channel(actual: Array, expected: Array) -> tuple[int, int] | None:
    """The axis and index of a slice that is gone, however little of the norm it holds.

    A slice is lost if half of it is error, and rounding cannot explain that: either its error
    is far above that of every sound slice, or it is all zeros where the reference is dense.
    """
    energy, error = np.square(expected), np.square(actual - expected)
    for axis, size in enumerate(expected.shape):
        if size < 2 or expected.size == 0:
            continue
        others = tuple(other for other in range(expected.ndim) if other != axis)
        slice_energy, slice_error = energy.mean(others), error.mean(others)
        sound = slice_error < slice_energy / 4
        suspect = ~sound & (slice_energy > _NEGLIGIBLE**2 * slice_energy.mean())
        if not suspect.any():
            continue
        outlying = slice_error > 16 * slice_error[sound].max(initial=0)
        dense = np.count_nonzero(expected, others) >= max(_CHANNEL_SAMPLE, expected.size / size / 2)
        erased = dense & ~actual.any(others)
        if (lost := np.flatnonzero(suspect & (outlying | erased))).size:
            return axis, int(lost[0])
    return None


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array.ravel()))
