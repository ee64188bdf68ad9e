"""Measures a float output's error per quantity (such as boxes or scores) and per channel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtbuild.accuracy.allowances import QUIET_OUTPUT, SMALL_PROBABILITY, Allowance
from trtbuild.accuracy.tensors.quantities import (
    Quantity,
    QuantityLayout,
    class_axis,
    count_by_label,
    finite,
    labelled_chunks,
    squares_by_label,
    squares_within_rows,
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


@dataclass
class _Sums:
    """Holds sums over an output. Each array has one sum for each quantity."""

    values: Array
    energy: Array
    error: Array
    counted_error: Array
    """The squared error, without that of tiny probabilities which are near enough."""
    energy_in_rows: float = 0
    """The energy that is left after subtracting each row's mean."""
    error_in_rows: float = 0


def least_probability(segment: Segment, expected: Array, precision: Precision) -> float:
    """Return the probability below which absolute error is checked in place of relative error.

    Return 0 if `segment` does not hold probabilities. Rounding a logit of -18 changes its tiny
    probability by several percent, which is harmless.
    """
    if not segment.is_probability:
        return 0.0
    unit = float(finite(expected).max(initial=0)) if segment.is_distribution else 1.0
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
        self._actual, self._expected, self._shape = actual, expected, expected.shape
        self._counts = count_by_label(self._labels, self._shape)
        quantities = [layout.quantity(label) for label in range(len(self._counts))]
        least = np.array([least_probability(q.segment, expected, precision) for q in quantities])
        self._least, self._tolerance, self._is_probability = least, tolerance, least > 0
        counts, sums = np.maximum(self._counts, 1), self._sums()
        energy, error = sums.energy, sums.error
        self._bare_errors = np.sqrt(error / np.where(energy, energy, 1))
        self.spread_error = max(
            _spread_error(quantities, error / counts, energy / counts, sums.values / counts),
            _row_spread_error(sums, expected.size, layout),
        )
        """The worst error relative to the standard deviation, for values with a large mean."""
        typical = np.square([quantity.typical for quantity in quantities])
        norm_floors = np.maximum(
            typical * np.maximum(1, counts * QUIET_OUTPUT.size**2), np.square(10 * least)
        )
        norms = np.maximum(energy, norm_floors)
        norms[norms == 0] = 1  # Use the absolute error where the reference is all zeros.
        self.errors = np.sqrt(sums.counted_error / norms)
        """The relative L2 error of each quantity."""
        self._slice_means = self._means_by_slice(
            np.maximum.reduce([self._peaks(norms), norms / counts, np.square(10 * least)])
        )

    def _chunks(self) -> Iterator[tuple[tuple[slice, ...], Array, Array, Array]]:
        """Yield each chunk's index, labels, expected values and differences."""
        for index, labels, (actual, expected) in labelled_chunks(
            self._labels, self._actual, self._expected
        ):
            actual -= expected
            yield index, labels, expected, actual

    def _counted(self, labels: Array, expected: Array, difference: Array) -> Array:
        """Return the squared errors, without those of tiny probabilities that are near enough."""
        errors, least = np.square(difference), self._least[labels]
        if not self._is_probability.any():
            return errors
        return np.where((expected < least) & (errors <= (self._tolerance * least) ** 2), 0, errors)

    def _sums(self) -> _Sums:
        count, shape = len(self._counts), self._shape
        sums = _Sums(*np.zeros((4, count)))
        has_rows = self._layout.row_spread and not self._labels.ndim
        for _, labels, expected, difference in self._chunks():
            sums.values += sum_by_label(expected, labels, count)
            sums.energy += squares_by_label(expected, labels, count)
            sums.error += squares_by_label(difference, labels, count)
            counted = self._counted(labels, expected, difference)
            sums.counted_error += sum_by_label(counted, labels, count)
            if has_rows and shape[class_axis(len(shape))] > 1:
                sums.energy_in_rows += squares_within_rows(expected)
                sums.error_in_rows += squares_within_rows(difference)
        return sums

    def _peaks(self, norms: Array) -> Array:
        """Return each quantity's energy-weighted mean square.

        That is the scale of the large values, however sparse the output is.
        """
        peaks = np.zeros(len(norms))
        for _, labels, (expected,) in labelled_chunks(self._labels, self._expected):
            peaks += squares_by_label(np.square(expected) / norms[labels], labels, len(norms))
        return peaks * norms

    def _means_by_slice(self, peaks: Array) -> dict[int, Array]:
        """Return by axis the mean energy and squared error of each slice, in units of `peaks`."""
        size = self._expected.size
        totals = {a: np.zeros((2, n)) for a, n in enumerate(self._shape) if n > 1 and size}
        for index, labels, expected, difference in self._chunks():
            squares = np.square(expected), self._counted(labels, expected, difference)
            for row, values in enumerate(each / peaks[labels] for each in squares):
                for axis, total in totals.items():
                    total[row, index[axis]] += values.sum(other_axes(values.ndim, axis))
        return {axis: total * self._shape[axis] / size for axis, total in totals.items()}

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
            size = self._expected.size // len(errors)
            found.append(Slice(axis, int(errors.argmax()), float(errors.max()), size))
        return found

    def lost_channel(self, rounding: float) -> tuple[int, int] | None:
        """Return the axis and index of a row or channel that is badly wrong, or else None.

        This catches channels too small to affect the overall error. Such a channel's error exceeds
        half its magnitude, and rounding cannot explain that: the error is far above that of every
        intact channel, or the channel is all zeros where the reference is not.
        """
        for axis, (energy, error) in self._slice_means.items():
            size, others = self._expected.size // len(energy), other_axes(len(self._shape), axis)
            is_intact = error <= energy / 4
            suspect = ~is_intact & (energy > _NEGLIGIBLE**2)
            if size < _SHORT_SLICE:
                suspect &= error > rounding**2
            if not suspect.any():
                continue
            outlying = error > 16 * error[is_intact].max(initial=0)
            dense = np.count_nonzero(finite(self._expected), others) >= max(_SHORT_SLICE, size / 2)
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


def _row_spread_error(sums: _Sums, size: int, layout: QuantityLayout) -> float:
    """Return the relative error after subtracting each row's mean, or 0 if the means are small."""
    if not sums.error_in_rows:
        return 0
    power = sums.energy.sum() / size
    variance = max(sums.energy_in_rows / size, layout.row_spread**2, power * _LEAST_SPREAD**2)
    has_offset = variance < power * _MOST_SPREAD**2
    return float(np.sqrt(sums.error_in_rows / size / variance)) if has_offset else 0


def _span(inside: Array | np.bool_) -> str:
    first, last = np.flatnonzero(inside)[[0, -1]]
    if last - first + 1 == inside.size:
        return ":"
    return f"{first}" if first == last else f"{first}:{last + 1}"
