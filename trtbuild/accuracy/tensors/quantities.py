"""Splits an output into quantities, such as boxes and scores, whose errors are measured apart.

Otherwise the norm of a large quantity would hide errors in a small one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtbuild.accuracy.tensors.segments import Segment
from trtbuild.data import Array
from trtbuild.data.arrays import chunks, largest_magnitude, other_axes, sum_of_squares

_MASK_EXPONENT = 10  # A mask value has a magnitude of at least 2**9.
_MASK_GAP = 5  # More powers of two than this separate mask values from the other values.
_SCALE_GAP = 4  # Channels whose scales differ by this ratio are different quantities.
_SMALLEST_GROUP = 1 / 16  # A smaller fraction of the channels is probably just inactive.
_UNIT_GAP = 16  # A channel that varies this many times less than the median may have other units.
_NEGLIGIBLE = 1e-4  # A value below this fraction of the output's scale is rounding noise.
_FEWEST_VALUES = 8  # Fewer values than this may all be near zero by chance.


@dataclass(frozen=True)
class Quantity:
    """Describes a group of an output's elements that share a meaning and a scale."""

    segment: Segment
    typical: float
    """The root mean square in a typical case."""
    is_mask_value: bool
    spread: float = 0.0
    """The standard deviation over all cases, or 0 if errors are not measured against it."""


@dataclass(frozen=True)
class QuantityLayout:
    """Records how an output splits into groups such as boxes and scores, and each group's scale."""

    segments: Sequence[Segment]
    mask_from: float
    """Values of this magnitude or more are mask values, such as the -1e9 of a masked logit."""
    groups: Array
    """The group index of each channel along one axis. Channels of similar scale share a group."""
    typical: Mapping[int, float] = field(default_factory=dict)
    overall: float = 0.0
    """The typical RMS of all unmasked values. Quantities with few elements use it as their scale.
    """
    spreads: Mapping[int, float] = field(default_factory=dict)
    row_spread: float = 0.0
    """The typical standard deviation along the class axis, or 0 if it is not checked."""

    @classmethod
    def of(
        cls,
        segments: Sequence[Segment],
        references: Sequence[tuple[Array, Array]],
        all_outputs: Sequence[Array],
    ) -> QuantityLayout:
        """Work out how an output splits into groups of similar values, from its reference values.

        `references` holds, for each ordinary test case, the values and each value's index into
        `segments`. `all_outputs` includes the edge cases too, and is only used to detect huge mask
        values such as -1e9.
        """
        mask_from = mask_threshold(all_outputs)
        is_plain = len(segments) == 1 and not segments[0].is_probability
        groups = _scale_groups(references, mask_from) if is_plain else np.zeros((), np.intp)
        layout = cls(segments, mask_from, groups)
        sizes, counts, overall = defaultdict(list), defaultdict[int, int](int), []
        moments = defaultdict[int, Array](lambda: np.zeros(2))
        for values, segment_ids in references:
            labels = layout.labels(values, segment_ids)
            count = count_by_label(labels, values.shape)
            sums, energy = np.zeros((2, len(count)))
            for _, own, (part,) in labelled_chunks(labels, values):
                sums += sum_by_label(part, own, len(count))
                energy += squares_by_label(part, own, len(count))
            for label in np.flatnonzero(count).tolist():
                sizes[label].append(np.sqrt(energy[label] / count[label]))
                counts[label] += count[label]
                moments[label] += sums[label], energy[label]
            overall.append(np.sqrt(energy[::2].sum() / max(count[::2].sum(), 1)))
        typical = {k: _typical(each) for k, each in sizes.items() if counts[k] >= _FEWEST_VALUES}
        spreads = {label: _spread(*moments[label] / counts[label]) for label in typical}
        row_spread = _row_spread([v for v, _ in references]) if is_plain and spreads.get(0) else 0.0
        return cls(segments, mask_from, groups, typical, _typical(overall), spreads, row_spread)

    def labels(self, expected: Array, segment_ids: Array) -> Array:
        """Return an integer label for each element, which says which group it is measured in.

        Huge mask values, such as -1e9, get odd labels and all other values get even ones.
        """
        labels = 2 * (segment_ids.astype(np.intp) + self.groups)
        if largest_magnitude(expected) < self.mask_from:
            return np.asarray(labels)
        is_masked = np.abs(expected) >= np.float64(self.mask_from)
        return np.asarray(labels + is_masked if is_masked.any() else labels)

    def quantity(self, label: int) -> Quantity:
        segment = self.segments[min(label // 2, len(self.segments) - 1)]
        # Do not scale probabilities by the whole output, which box coordinates dominate.
        usual = 0.0 if segment.is_probability else self.overall
        is_mask_value = bool(label % 2)
        spread = 0.0 if is_mask_value or segment.is_probability else self.spreads.get(label, 0.0)
        return Quantity(segment, self.typical.get(label) or usual, is_mask_value, spread)


def class_axis(rank: int) -> int:
    """Return the usual axis of classes or channels: 1 from rank 4 up, otherwise the last."""
    return 1 if rank >= 4 else -1


def finite(array: Array) -> Array:
    """Return a float64 copy with the infinities replaced by zeros."""
    widened = np.array(array, float, order="C")
    widened[np.isinf(widened)] = 0
    return widened


def finite_chunks(*arrays: Array) -> Iterator[tuple[tuple[slice, ...], list[Array]]]:
    """Yield each chunk's index, and that chunk of each array as float64 with no infinities.

    A chunk never cuts through a row along the class axis.
    """
    shape = arrays[0].shape
    for index in chunks(shape, class_axis(len(shape))):
        yield index, [finite(each[index]) for each in arrays]


def labelled_chunks(
    labels: Array, *arrays: Array
) -> Iterator[tuple[tuple[slice, ...], Array, list[Array]]]:
    """Yield `finite_chunks` with each chunk's part of `labels`, which broadcasts to the arrays."""
    for index, parts in finite_chunks(*arrays):
        cuts = [index[axis] if size > 1 else slice(None) for axis, size in enumerate(labels.shape)]
        yield index, np.asarray(labels[tuple(cuts)]), parts


def sum_by_label(values: Array, labels: Array, count: int) -> Array:
    """Return an array of `count` items, whose item i is the sum of the values with label i."""
    if labels.ndim:
        shared = tuple(axis for axis, size in enumerate(labels.shape) if size == 1)
        values = values.sum(shared, keepdims=True) if shared else values
    return np.bincount(labels.ravel(), values.ravel() if labels.ndim else [values.sum()], count)


def squares_by_label(values: Array, labels: Array, count: int) -> Array:
    """Return `sum_by_label` of the squares of the values."""
    squares = np.square(values) if labels.ndim else np.asarray(sum_of_squares(values))
    return sum_by_label(squares, labels, count)


def squares_within_rows(values: Array) -> float:
    """Return the sum of squares of float64 values, after subtracting each row's mean.

    A row runs along the class axis.
    """
    if not values.size:
        return 0.0
    means = values.mean(class_axis(values.ndim))
    return max(0.0, sum_of_squares(values) - values.size * float(np.square(means).mean()))


def count_by_label(labels: Array, shape: tuple[int, ...]) -> Array:
    """Return how many elements of an output of this shape have each label."""
    return np.bincount(labels.ravel()) * (int(np.prod(shape)) // max(labels.size, 1))


def mask_threshold(arrays: Sequence[Array]) -> float:
    """Return a magnitude that separates mask values like -1e9 from the ordinary values.

    Return infinity if the arrays hold no mask values.
    """
    if all(largest_magnitude(each) < 2 ** (_MASK_EXPONENT - 1) for each in arrays):
        return np.inf
    parts = (part for each in arrays for _, (part,) in finite_chunks(each))
    nonzero = (each[np.isfinite(each) & (each != 0)] for each in parts)
    exponents = np.unique(np.concatenate([np.unique(np.frexp(each)[1]) for each in nonzero]))
    beyond = exponents[1:][(np.diff(exponents) > _MASK_GAP) & (exponents[1:] >= _MASK_EXPONENT)]
    return 2.0 ** (int(beyond[0]) - 2) if beyond.size else np.inf


def _typical(sizes: Sequence[float]) -> float:
    """Return the upper quartile of `sizes`, which one blank or extreme test case cannot skew."""
    return float(np.quantile(sizes, 0.75, method="lower" if len(sizes) > 4 else "higher"))


def _spread(mean: float, power: float) -> float:
    """Return the standard deviation, or 0 if the values are constant up to rounding."""
    spread = float(np.sqrt(max(power - mean**2, 0)))
    return spread if spread > _NEGLIGIBLE * abs(mean) else 0.0


def _row_spread(outputs: Sequence[Array]) -> float:
    axis = class_axis(outputs[0].ndim)
    rows = [v for v in outputs if v.ndim > 1 and v.size and v.shape[axis] >= _FEWEST_VALUES]
    if not rows:
        return 0.0

    def mean_of(total: Callable[[Array], float], values: Array) -> float:
        return sum(total(part) for _, (part,) in finite_chunks(values)) / values.size

    spread = _typical([np.sqrt(mean_of(squares_within_rows, each)) for each in rows])
    magnitude = mean_of(lambda part: np.abs(part).sum(), rows[0])
    return spread if spread > _NEGLIGIBLE * magnitude else 0.0


def _scale_groups(references: Sequence[tuple[Array, Array]], mask_from: float) -> Array:
    """Return a group index for each channel, so that channels of similar magnitude share a group.

    The channel axis is taken to be the fixed-size axis along which the magnitudes differ most.
    """
    shapes = np.array([values.shape for values, _ in references])
    axes = [a for a, sizes in enumerate(shapes.T) if 1 < sizes.min() == sizes.max()]
    axes = [a for a in axes if shapes.prod(1).sum() >= _FEWEST_VALUES * shapes[0, a]]
    widest, groups = 0.0, np.zeros((), np.intp)
    if not axes:
        return groups
    moments = {axis: np.zeros((3, shapes[0, axis])) for axis in axes}
    for index, (part,) in (each for values, _ in references for each in finite_chunks(values)):
        plain = np.where(np.abs(part) < mask_from, part, 0)
        for axis in axes:
            others, indices = other_axes(plain.ndim, axis), list(range(plain.ndim))
            squares = np.einsum(plain, indices, plain, indices, [axis])
            sums = [np.count_nonzero(plain, others), plain.sum(others), squares]
            moments[axis][:, index[axis]] += sums
    for axis, totals in moments.items():
        density, means, powers = totals * shapes[0, axis] / shapes.prod(1).sum()
        scales, deviations = np.sqrt(powers), np.sqrt(np.abs(powers - means**2))
        order = np.argsort(scales)
        order = order[scales[order] > _NEGLIGIBLE * min(scales.max(), 1)]
        ordered = scales[order]
        ratios = ordered[1:] / ordered[:-1]
        # A few small channels form a group only if they seem to have other units: they are rarely
        # zero and vary little. Otherwise they are nearly inactive, and get the other channels'
        # rounding error.
        has_own_units = (density > 0.75) & (deviations * _UNIT_GAP < np.median(deviations))
        few = max(0, int(np.ceil(_SMALLEST_GROUP * len(scales))) - 1)
        ratios[:few][~np.logical_and.accumulate(has_own_units[order])[:-1][:few]] = 1
        if (ratio := ratios.max(initial=0)) >= max(_SCALE_GAP, widest):
            shape = np.where(np.arange(shapes.shape[1]) == axis, -1, 1)
            found = np.searchsorted(ordered[1:][ratios >= _SCALE_GAP], scales, "right")
            widest, groups = ratio, found.reshape(shape)
    return groups
