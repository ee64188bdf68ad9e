"""A recipe's samples, split into those that calibrate and those that judge."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.data.generated import generate, shape_tensor
from trtbuild.data.readers import Reader
from trtbuild.errors import Key, RecipeError, suggest
from trtbuild.profiles.optimization import Sizes
from trtbuild.recipe.accuracy import HELD_OUT_EVERY, RANDOM, SAMPLES_SEEN_BY_CHECKS, Images
from trtbuild.recipe.model import Profile
from trtbuild.records.graph import TensorSpec

MOST_BYTES_HELD = 1 << 28


@dataclass(frozen=True)
class Sample:
    label: str
    arrays: Arrays
    sizes: Sizes


class Samples:
    """Every fourth sample, up to 64 of them, judges the result and is kept from calibration."""

    def __init__(
        self,
        source: str | Images | None,
        inputs: Sequence[TensorSpec],
        profiles: Sequence[Profile] = (),
        key: Key = ("data",),
    ) -> None:
        self.source, self.inputs, self.key = source or RANDOM, inputs, key
        self._reader = Reader(inputs, profiles, key)
        self._held_out: list[Sample] = []

    @property
    def is_random(self) -> bool:
        return self.source == RANDOM

    def __iter__(self) -> Iterator[Sample]:
        label = None
        for label, arrays in self._reader.read(self.source):
            yield _checked(label, arrays, self.inputs, self.key)
        if label is None:
            raise RecipeError(f"{self.source} holds no samples", key=self.key)

    def calibrating(self) -> Iterator[Sample]:
        last = SAMPLES_SEEN_BY_CHECKS
        return (each for n, each in enumerate(self, 1) if n % HELD_OUT_EVERY or n > last)

    def held_out(self) -> list[Sample]:
        """With fewer than four samples, these are the ones that calibrate."""
        if not self._held_out and not self.is_random:
            last = SAMPLES_SEEN_BY_CHECKS
            chosen = itertools.islice(self, HELD_OUT_EVERY - 1, last, HELD_OUT_EVERY)
            self._held_out = in_memory(chosen) or list(self)
        return self._held_out

    def judging_at(self, sizes: Sizes, seed: int) -> Arrays:
        """Inputs of exactly these sizes, made of samples that nothing else has seen."""
        if self.is_random:
            return generate(self.inputs, sizes, seed)
        return fit(self.held_out(), self.inputs, sizes, start=seed)

    def example_at(self, sizes: Sizes) -> Arrays:
        """Inputs to trace the model with."""
        if self.is_random:
            return generate(self.inputs, sizes, seed=0)
        return fit([next(iter(self))], self.inputs, sizes)


def in_memory(samples: Iterable[Sample]) -> list[Sample]:
    """As many as may be held at once."""
    held, size = [], 0
    for sample in samples:
        held.append(sample)
        if (size := size + sum(a.nbytes for a in sample.arrays.values())) > MOST_BYTES_HELD:
            break
    return held


def batch_dimension(inputs: Sequence[TensorSpec]) -> int | str | None:
    """What samples are stacked along: the leading dimension of the first input."""
    return next((spec.shape[0] for spec in inputs if spec.shape), None)


def fit(
    samples: Sequence[Sample], inputs: Sequence[TensorSpec], sizes: Sizes, start: int = 0
) -> Arrays:
    """Stack samples along the leading dimension, and crop or repeat them along the others."""
    leading, start = batch_dimension(inputs), start % len(samples)
    samples = [*samples[start:], *samples[:start]]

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


def _checked(label: str, arrays: Arrays, inputs: Sequence[TensorSpec], key: Key) -> Sample:
    def refuse(problem: str, fix: str | None = None) -> RecipeError:
        return RecipeError(f"{label}: {problem}", fix=fix, key=key)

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
            array = array[np.newaxis]
            if isinstance(spec.shape[0], int):
                array = array.repeat(spec.shape[0], axis=0)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        arrays[spec.name] = array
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
        if "float" in spec.dtype and np.isposinf(array).any():  # a mask may hold minus infinity
            raise refuse(f"`{spec.name}` holds infinity")
    return Sample(label, arrays, sizes)
