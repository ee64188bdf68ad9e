"""Crops, repeats and stacks a user's samples to a given shape, keeping masks and lengths valid."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.data.arrays import wrapped
from trtbuild.data.generated import FREE_KINDS, MASKS, generate, visible_in
from trtbuild.profiles.optimization import Sizes
from trtbuild.recipe.dim_expressions import size_at
from trtbuild.records.generation import CACHE
from trtbuild.records.graph import TensorSpec

_SHORTEST_SIGNAL = 16  # A shorter fixed axis may hold distinct features, so it is not rolled.


@dataclass(frozen=True)
class Sample:
    """Holds one set of input arrays, where it came from, and the size of each named dimension."""

    label: str
    arrays: Arrays
    sizes: Sizes

    @property
    def bytes(self) -> int:
        """Return the size of the sample's arrays in bytes. A broadcast scalar counts as zero."""
        return sum(array.nbytes for array in self.arrays.values() if any(array.strides))


def batch_dimension(inputs: Sequence[TensorSpec]) -> int | str | None:
    """Return the batch dimension, which is taken to be the first dimension of the first input."""
    return next((spec.shape[0] for spec in inputs if spec.shape), None)


def rows_of(sample: Sample, inputs: Sequence[TensorSpec]) -> Iterator[Sample]:
    """Split a batched sample into samples of one batch item each.

    Each keeps the `sizes` of the original sample, including its batch size.
    """
    stacked = _stacked(inputs)
    for index in range(len(sample.arrays[stacked[0]]) if stacked else 1):
        row = {name: sample.arrays[name][index : index + 1] for name in stacked}
        yield Sample(sample.label, sample.arrays | row, sample.sizes)


def fit(
    samples: Sequence[Sample], inputs: Sequence[TensorSpec], sizes: Sizes, start: int = 0
) -> Arrays:
    """Make one set of input arrays with the dimension sizes `sizes` out of the user's samples.

    Samples are stacked along the batch axis, beginning at index `start`, and are cropped or
    repeated along the other axes.
    """
    if caches := [spec for spec in inputs if spec.kind == CACHE]:
        others = [spec for spec in inputs if spec.kind != CACHE]
        return fit(samples, others, sizes, start) | generate(caches, sizes, 0)
    start, stacked = start % len(samples), _stacked(inputs)
    samples = [*samples[start:], *samples[:start]]
    count = next((spec.shape_at(sizes)[0] for spec in inputs if spec.name in stacked), 1)
    rows = itertools.islice((r for each in samples for r in rows_of(each, inputs)), max(count, 1))
    resized = [_resized(row.arrays, inputs, sizes) for row in rows] or [samples[0].arrays]
    fitted = {}
    for spec in inputs:
        parts = [row[spec.name] for row in resized]
        joined = np.concatenate(parts) if spec.name in stacked else parts[0]
        fitted[spec.name] = wrapped(joined, spec.shape_at(sizes))
        is_resized = any(samples[0].sizes.get(name) != size for name, size in sizes.items())
        if spec.values is not None or (spec.kind in ("offsets", "boundaries") and is_resized):
            fitted |= generate([spec], sizes, start)
    return fitted


def with_distinct_batch_items(arrays: Arrays, inputs: Sequence[TensorSpec], seed: int) -> Arrays:
    """Perturb duplicate items in a batch, so that a test notices if a graph mixes items up."""
    rng, arrays = np.random.default_rng(seed), dict(arrays)
    for spec in inputs:
        is_free = spec.kind in (*FREE_KINDS, "indices") and spec.values is None
        if is_free and len(spec.shape) > 1 and spec.shape[0] == batch_dimension(inputs):
            rows, seen = arrays[spec.name].copy(), set()
            for index, row in enumerate(rows):
                if (content := hash(row.tobytes())) in seen and row.size:
                    rows[index] = _varied(row, spec, index, rng)
                seen.add(content)
            arrays[spec.name] = rows
    return arrays


def _varied(row: Array, spec: TensorSpec, shift: int, rng: np.random.Generator) -> Array:
    wide = row.astype(np.float32)
    if np.isfinite(wide).all() and (wide % 1).any():
        reach = np.minimum(np.abs(wide), wide.std() or np.inf)
        varied = wide + reach * rng.uniform(-0.5, 0.5, row.shape)
        return varied.clip(wide.min(), wide.max()) if wide.std() else varied
    axis = int(np.argmax(row.shape))
    is_signal = isinstance(spec.shape[1 + axis], str) or row.shape[axis] >= _SHORTEST_SIGNAL
    return np.roll(row, shift, axis) if is_signal else row


def _stacked(inputs: Sequence[TensorSpec]) -> list[str]:
    leading = batch_dimension(inputs)
    return [s.name for s in inputs if isinstance(leading, str) and s.shape[:1] == (leading,)]


def _resized(row: Arrays, inputs: Sequence[TensorSpec], sizes: Sizes) -> Arrays:
    """Crop or repeat one batch item along its dynamic axes to reach `sizes`.

    Inputs that share a dimension are cut at the same positions, so tokens and masks stay aligned.
    """
    stacked, resized = _stacked(inputs), dict(row)
    axes = [(s, axis) for s in inputs for axis in range(s.name in stacked, len(s.shape))]
    for dimension in dict.fromkeys(spec.shape[axis] for spec, axis in axes):
        along = [(spec, axis) for spec, axis in axes if spec.shape[axis] == dimension]
        length = row[along[0][0].name].shape[along[0][1]]
        if not isinstance(dimension, str) or length in (0, size := size_at(dimension, sizes)):
            continue
        visible = _visible(row, inputs, dimension, length)
        indices = _resize_indices(visible, size)
        for spec, axis in along:
            resized[spec.name] = resized[spec.name].take(indices, axis)
        for spec in (each for each in inputs if each.of == dimension):
            if spec.kind == "indices":
                resized[spec.name] = resized[spec.name] % max(size, 1)
            elif spec.kind == "lengths":
                grown = resized[spec.name] + max(size - length, 0)
                resized[spec.name] = np.asarray(np.minimum(grown, size), spec.dtype)
    return resized


def _visible(row: Arrays, inputs: Sequence[TensorSpec], dimension: str, length: int) -> Array:
    for spec in inputs:
        if spec.kind in MASKS and spec.shape[-1:] == (dimension,):
            return np.asarray(visible_in(spec, row[spec.name]).reshape(-1, length).any(0))
        if spec.kind == "lengths" and spec.of == dimension:
            return np.arange(length) < row[spec.name].max(initial=0)
    return np.ones(length, bool)


def _resize_indices(visible: Array, size: int) -> Array:
    """Return the indices to gather in order to crop or extend a sequence to `size` positions.

    `visible` is False at padding. Padding is cropped first, and is never repeated.
    """
    length = len(visible)
    first, end = int(visible.argmax()), length - int(visible[::-1].argmax())
    if size < length:
        return min(first, max(end - size, 0)) + np.arange(size)
    content = first + np.arange(end - first + size - length) % (end - first)
    return np.concatenate([np.arange(first), content, np.arange(end, length)])
