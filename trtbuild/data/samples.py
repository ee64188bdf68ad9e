"""A recipe's samples, split into those that calibrate and those that judge."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.data import Array, Arrays, readers
from trtbuild.data.generated import generate, shape_tensor
from trtbuild.errors import RecipeError, suggest
from trtbuild.profiles.optimization import Sizes
from trtbuild.recipe.accuracy import RANDOM
from trtbuild.records.graph import TensorSpec

HELD_OUT_EVERY = 4
MOST_HELD_OUT = 64


@dataclass(frozen=True)
class Sample:
    label: str
    arrays: Arrays
    sizes: Sizes


class Samples:
    """Every fourth sample judges the result and is kept from calibration, given four or more."""

    def __init__(self, source: str | None, inputs: Sequence[TensorSpec]) -> None:
        self.source = source or RANDOM
        self.inputs = inputs
        self._held_out: list[Sample] = []

    @property
    def is_random(self) -> bool:
        return self.source == RANDOM

    def calibrating(self) -> Iterator[Sample]:
        return (sample for index, sample in enumerate(self._all(), 1) if index % HELD_OUT_EVERY)

    def held_out(self) -> list[Sample]:
        if not self._held_out and not self.is_random:
            last = MOST_HELD_OUT * HELD_OUT_EVERY
            chosen = itertools.islice(self._all(), HELD_OUT_EVERY - 1, last, HELD_OUT_EVERY)
            self._held_out = list(chosen) or list(self._all())
        return self._held_out

    def judging_at(self, sizes: Sizes, seed: int) -> Arrays:
        """Inputs of exactly these sizes, made of samples that nothing else has seen."""
        if self.is_random:
            return generate(self.inputs, sizes, seed)
        pool = self.held_out()
        start = seed % len(pool)
        return fit(pool[start:] + pool[:start], self.inputs, sizes)

    def example_at(self, sizes: Sizes) -> Arrays:
        """Inputs to trace the model with."""
        if self.is_random:
            return generate(self.inputs, sizes, seed=0)
        return fit([next(self.calibrating())], self.inputs, sizes)

    def _all(self) -> Iterator[Sample]:
        label = None
        for label, arrays in readers.read(self.source, [spec.name for spec in self.inputs]):
            yield _checked(label, arrays, self.inputs)
        if label is None:
            raise RecipeError(f"{self.source} holds no samples", key=("data",))


def fit(samples: Sequence[Sample], inputs: Sequence[TensorSpec], sizes: Sizes) -> Arrays:
    """Stack samples along the leading dimension, and crop or repeat them along the others."""
    leading = next((spec.shape[0] for spec in inputs if spec.shape), None)

    def fitted(spec: TensorSpec) -> Array:
        shape = spec.shape_at(sizes)
        if spec.values is not None:
            return shape_tensor(spec, sizes)
        if not isinstance(leading, str) or spec.shape[:1] != (leading,):
            return _wrapped(samples[0].arrays[spec.name], shape)
        rows = (row for sample in samples for row in sample.arrays[spec.name])
        stacked = [_wrapped(row, shape[1:]) for row in itertools.islice(rows, shape[0])]
        return _wrapped(np.array(stacked, spec.dtype), shape)

    return {spec.name: fitted(spec) for spec in inputs}


def _wrapped(array: Array, shape: tuple[int, ...]) -> Array:
    if array.size == 0:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _checked(label: str, arrays: Arrays, inputs: Sequence[TensorSpec]) -> Sample:
    def refuse(problem: str, fix: str | None = None) -> RecipeError:
        return RecipeError(f"{label}: {problem}", fix=fix, key=("data",))

    names = [spec.name for spec in inputs]
    for name in arrays.keys() - names:
        raise refuse(f"the model has no input `{name}`", suggest(name, names))
    sizes: Sizes = {}
    for spec in inputs:
        if spec.name not in arrays:
            raise refuse(f"it has no array for the input `{spec.name}`")
        array = arrays[spec.name]
        found = f"{array.dtype}{list(array.shape)}"
        if array.ndim == len(spec.shape) - 1:  # one item, saved without its batch axis
            array = arrays[spec.name] = array[np.newaxis]
        if array.dtype != spec.dtype:
            raise refuse(f"it holds {found} for {spec}", f"save it with .astype('{spec.dtype}')")
        if array.ndim != len(spec.shape):
            raise refuse(f"it holds {found} for {spec}")
        pairs = list(zip(spec.shape, array.shape, strict=True))
        pairs += zip(spec.values or (), array.flat, strict=False)
        for wanted, size in pairs:
            if size != (sizes.setdefault(wanted, int(size)) if isinstance(wanted, str) else wanted):
                where = f", where {wanted} is {sizes[wanted]}" if isinstance(wanted, str) else ""
                raise refuse(f"it holds {found} for {spec}{where}")
        if "float" in spec.dtype and np.isnan(array).any():
            raise refuse(f"`{spec.name}` holds NaN")
    return Sample(label, arrays, sizes)
