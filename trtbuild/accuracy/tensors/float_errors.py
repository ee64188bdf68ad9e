"""Measures a float output's error per quantity (such as boxes or scores) and per channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtbuild.accuracy.allowances import QUIET_OUTPUT, SMALL_PROBABILITY, Allowance
from trtbuild.accuracy.tensors.quantities import (
    Quantity,
    QuantityLayout,
    class_axis,
    count_by_label,
    finite,
    row_variance,
    squares_by_label,
    sum_by_label,
)
from trtbuild.accuracy.tensors.segments import Segment
from trtbuild.data import Array
from trtbuild.data.arrays import other_axes
from trtbuild.recipe.precision import Precision

_LEAST_SPREAD = 1 / 128  # The standard deviation is floored at this fraction of the RMS.
_MOST_SPREAD = 1 / 2  # Above this ratio of standard deviation to RMS, the L2 error suffices.
_NEGLIGIBLE = 1e-4  # Values below this fraction of a quantity's scale may underflow in fp16.
_SHORT_SLICE = 8  # A slice with fewer elements may be near zero by chance.


@dataclass(frozen=True)
class Slice:
    """Holds the error of the slice at one index along one axis."""

    axis: int
    index: int
    error: float
    """The RMS error, relative to the larger of the slice's magnitude and its quantity's."""
    size: int


def least_probability(segment: Segment, expected: Array, precision: Precision) -> float:
    """Return the probability below which absolute error is checked in place of relative error.

    Return 0 if `segment` does not hold probabilities. Rounding a logit of -18 changes its tiny
    probability by several percent, which is harmless.
    """
    if not segment.is_probability:
        return 0.0
    unit = float(expected.max(initial=0)) if segment.is_distribution else 1.0
    return unit * SMALL_PROBABILITY.size / (50 if precision == Precision.FP32 else 1)


class FloatErrors:
    """Computes the errors of one float output on one test case. Infinities are ignored."""

    def __init__(
        self,
        actual: Array,
        expected: Array,
        layout: QuantityLayout,
        segment_ids: Array,
        precision: Precision,
        tolerance: float,
    ) -> None:
        self._layout, self._labels = layout, layout.labels(expected, segment_ids)
        # Logits can take gigabytes as float64, so two arrays are made and then changed in place.
        self._actual, difference, expected = actual, finite(actual), finite(expected)
        difference -= expected
        self._shape, labels = expected.shape, self._labels
        self._counts = count_by_label(labels, self._shape)
        quantities = [layout.quantity(label) for label in range(len(self._counts))]
        least = np.array([least_probability(q.segment, expected, precision) for q in quantities])
        counts = np.maximum(self._counts, 1)
        means = sum_by_label(expected, labels) / counts
        row_spread_error = 0 if labels.ndim else _row_spread_error(difference, expected, layout)
        is_small = expected < least[labels] if least.any() else None
        self._energy = np.square(expected, out=expected)
        self._error = np.square(difference, out=difference)
        energy, error = sum_by_label(self._energy, labels), sum_by_label(self._error, labels)
        self._bare_errors = np.sqrt(error / np.where(energy, energy, 1))
        self._is_probability = least > 0
        self.spread_error = max(
            _spread_error(quantities, error / counts, energy / counts, means), row_spread_error
        )
        """The worst error relative to the standard deviation, for values with a large mean."""
        if is_small is not None:
            self._error[is_small & (self._error <= np.square(tolerance * least[labels]))] = 0
        typical = np.square([quantity.typical for quantity in quantities])
        norm_floors = np.maximum(
            typical * np.maximum(1, counts * QUIET_OUTPUT.size**2), np.square(10 * least)
        )
        norms = np.maximum(energy, norm_floors)
        norms[norms == 0] = 1  # Use the absolute error where the reference is all zeros.
        self.errors = np.sqrt(sum_by_label(self._error, labels) / norms)
        """The relative L2 error of each quantity."""
        # An energy-weighted mean gives the scale of the large values, however sparse the output is.
        self._energy /= norms[labels]
        peaks = squares_by_label(self._energy, labels) * norms
        peaks = np.maximum.reduce([peaks, norms / counts, np.square(10 * least)])
        self._energy *= (norms / peaks)[labels]
        self._error /= peaks[labels]
        self._slice_means: dict[int, tuple[Array, Array]] = {}
        for axis, size in enumerate(self._shape):
            if size > 1 and expected.size:
                others = other_axes(expected.ndim, axis)
                self._slice_means[axis] = self._energy.mean(others), self._error.mean(others)

    def allowances_used(self, tolerance: float) -> set[Allowance]:
        """Return the special rules that the output needed in order to meet the tolerance.

        There are two: one for tiny probabilities, and one for an output far below its usual size.
        """
        saved = (self._bare_errors > tolerance) & (self.errors <= tolerance)
        return {SMALL_PROBABILITY if each else QUIET_OUTPUT for each in self._is_probability[saved]}

    def worst_quantity(self) -> str:
        """Name the group of values with the largest error, such as "its probabilities at [:, 4:]".

        Return "" if the output is measured as a single group.
        """
        if len(present := np.flatnonzero(self._counts)) < 2:
            return ""
        label = int(present[self.errors[present].argmax()])
        quantity, layout = self._layout.quantity(label), self._layout
        if quantity.is_mask_value:
            return "its mask values"
        name = "its probabilities" if quantity.segment.is_probability else "its values"
        if len(layout.segments) > 1:
            name += f" from {quantity.segment.name}"
        inside = np.broadcast_to(self._labels == label, self._shape)
        spans = [_span(inside.any(other_axes(inside.ndim, axis))) for axis in range(inside.ndim)]
        if set(spans) != {":"}:
            return f"{name} at [{', '.join(spans)}]"
        return f"{name} outside the masked positions" if self._counts[1::2].any() else name

    def worst_slices(self) -> list[Slice]:
        """Return the slice with the largest error along each axis."""
        found = []
        for axis, (energy, error) in self._slice_means.items():
            errors = np.sqrt(error / np.maximum(energy, 1))
            size = self._error.size // len(errors)
            found.append(Slice(axis, int(errors.argmax()), float(errors.max()), size))
        return found

    def lost_channel(self, rounding: float) -> tuple[int, int] | None:
        """Return the axis and index of a row or channel that is badly wrong, or else None.

        This catches channels too small to affect the overall error. Such a channel's error exceeds
        half its magnitude, and rounding cannot explain that: the error is far above that of every
        intact channel, or the channel is all zeros where the reference is not.
        """
        for axis, (energy, error) in self._slice_means.items():
            size, others = self._error.size // len(energy), other_axes(len(self._shape), axis)
            is_intact = error <= energy / 4
            suspect = ~is_intact & (energy > _NEGLIGIBLE**2)
            if size < _SHORT_SLICE:
                suspect &= error > rounding**2
            if not suspect.any():
                continue
            outlying = error > 16 * error[is_intact].max(initial=0)
            dense = np.count_nonzero(self._energy, others) >= max(_SHORT_SLICE, size / 2)
            erased = dense & ~finite(self._actual).any(others)
            if (lost := np.flatnonzero(suspect & (outlying | erased))).size:
                return axis, int(lost[0])
        return None


def _spread_error(quantities: list[Quantity], error: Array, power: Array, mean: Array) -> float:
    """Return the worst ratio of RMS error to standard deviation, among values with a large mean.

    A large mean would otherwise hide errors from the relative L2 error. `error`, `power` and `mean`
    hold the mean squared error, mean square and mean of each group in `quantities`.
    """
    typical = np.square([quantity.spread for quantity in quantities])
    variance = np.maximum.reduce([power - mean**2, typical, power * _LEAST_SPREAD**2])
    has_offset = (typical > 0) & (variance < power * _MOST_SPREAD**2)
    return float(np.sqrt(error[has_offset] / variance[has_offset]).max(initial=0))


def _row_spread_error(difference: Array, expected: Array, layout: QuantityLayout) -> float:
    """Return the relative error after subtracting each row's mean, or 0 if the means are small."""
    if not layout.row_spread or not expected.size or expected.shape[class_axis(expected.ndim)] < 2:
        return 0
    power = float(np.vdot(expected, expected)) / expected.size
    variance = max(row_variance(expected), layout.row_spread**2, power * _LEAST_SPREAD**2)
    has_offset = variance < power * _MOST_SPREAD**2
    return float(np.sqrt(row_variance(difference) / variance)) if has_offset else 0


def _span(inside: Array | np.bool_) -> str:
    first, last = np.flatnonzero(inside)[[0, -1]]
    if last - first + 1 == inside.size:
        return ":"
    return f"{first}" if first == last else f"{first}:{last + 1}"
