"""Chooses the clipping threshold of a quantized tensor from a histogram of its magnitudes."""

from __future__ import annotations

import numpy as np

from trtbuild.data import Array
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Calibration

_FINITE_BINS = 0x7F80
_EDGES = (np.arange(_FINITE_BINS + 1, dtype=np.uint32) << 16).view(np.float32).astype(float)
_EDGES[-1] = np.finfo(np.float32).max
_LEVELS = 128
_LINEAR_BINS = 2048


class Histogram:
    """Counts magnitudes in bins given by the upper 16 bits of a float32, each under 1% wide.

    It needs no range in advance, takes fixed memory, and does not depend on the order of samples.
    """

    def __init__(self) -> None:
        self.counts = np.zeros(_FINITE_BINS, np.int64)

    def add(self, values: Array) -> None:
        bins = (values.ravel().view(np.uint32) >> 16) & 0x7FFF
        self.counts += np.bincount(bins, minlength=_FINITE_BINS)[:_FINITE_BINS]

    def clip(self, largest: float, precision: Precision, calibration: Calibration) -> float:
        """Return the clipping threshold that the recipe's calibration method chooses."""
        if not self.counts[1:].any() or calibration.method == "max":
            return largest
        if calibration.method == "percentile":
            last = np.searchsorted(
                self._cumulative_counts(), calibration.percentile / 100 * self.counts.sum()
            )
            return min(largest, _EDGES[last]) if last > 1 else largest
        if precision == Precision.FP8:  # fp8's error is relative, so headroom costs nothing.
            return 2 * largest
        if calibration.method == "entropy":
            return self._least_divergence(largest)
        # A small sample underestimates the tail, so widen the range.
        unseen_tail = 1 + min(0.5, 8 / float(self.counts.sum()) ** 0.5)
        return self._least_squares(largest) * unseen_tail

    def _cumulative_counts(self) -> Array:
        return np.concatenate([[0], self.counts.cumsum()])

    def _least_squares(self, largest: float) -> float:
        """Return the threshold with the least squared error from clipping and rounding."""
        used = np.flatnonzero(self.counts)
        values = np.minimum((_EDGES[used] + _EDGES[used + 1]) / 2, largest)
        clips = largest * np.geomspace(1, 1 / 64, 121)[:, np.newaxis]
        rounding = np.minimum(values**2, (clips / (_LEVELS - 1)) ** 2 / 12)
        errors = np.where(values > clips, (values - clips) ** 2, 0) + rounding
        return float(clips[(errors @ self.counts[used]).argmin(), 0])

    def _least_divergence(self, largest: float) -> float:
        """Return the threshold with the least KL divergence, as in entropy calibration."""
        edges = np.linspace(0, largest, _LINEAR_BINS + 1)
        counts = np.diff(np.interp(edges, _EDGES, self._cumulative_counts()))
        counts[-1] += self.counts.sum() - counts.sum()
        counts[0] = counts[1]  # Ignore a ReLU's zeros, which are exact at any scale.
        ends = range(_LINEAR_BINS, _LEVELS - 1, -16)
        return float(edges[min(ends, key=lambda end: _divergence(counts, end))])


def _divergence(counts: Array, end: int) -> float:
    kept, level = counts[:end], np.arange(end) * _LEVELS // end
    clipped = kept.copy()
    clipped[-1] += counts[end:].sum()
    used = clipped > 0
    quantized = (np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1))[level][used]
    exact = clipped[used]
    return float(exact @ np.log(exact / np.maximum(quantized, 1e-3)))
