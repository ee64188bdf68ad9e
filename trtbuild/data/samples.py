"""Splits a recipe's samples into a calibration set and a held-out set for accuracy checks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trtbuild.data import Arrays, state_values
from trtbuild.data.batches import batched
from trtbuild.data.fitting import Sample, batch_dimension, fit, with_distinct_batch_items
from trtbuild.data.generated import generate
from trtbuild.data.readers import Reader
from trtbuild.errors import Key, RecipeError, suggest
from trtbuild.profiles.arithmetic import solve_sizes
from trtbuild.profiles.optimization import Sizes, corner, overall_bounds
from trtbuild.recipe.dim_expressions import exact_size, names_in
from trtbuild.recipe.schema.accuracy import HELD_OUT_EVERY, MOST_GENERATED, RANDOM, is_generator
from trtbuild.recipe.schema.media import Media
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec

MOST_BYTES_HELD = 1 << 28
_LAST_HELD_OUT = 64 * HELD_OUT_EVERY


class Samples:
    """Reads and validates the input samples that a recipe's `data` names, one at a time.

    Every fourth sample, up to 64 of them, is held out of calibration to check accuracy on.
    """

    def __init__(
        self,
        source: str | Media | None,
        inputs: Sequence[TensorSpec],
        profiles: Sequence[Profile] = (),
        key: Key = ("data",),
    ) -> None:
        self.source, self.inputs, self.key = source or RANDOM, inputs, key
        self.profiles = profiles
        self._ranged = {name for profile in profiles for name in profile}
        self._held_out: list[Sample] = []
        self._read_for = inputs
        self.reached: Arrays = {}
        """Realistic values for the state inputs. If empty, samples use the initial state."""

    @property
    def is_random(self) -> bool:
        return self.source == RANDOM

    def __iter__(self) -> Iterator[Sample]:
        """Yield every sample. Images, texts and audio are batched if the batch size is fixed."""
        leading = batch_dimension(self.inputs)
        least, most = overall_bounds(self.profiles).get(str(leading), (1, 1))
        if not isinstance(self.source, Media) or least != most or least < 2:
            return self._read()
        batches = batched(self._read(), self.inputs, {str(leading): least})
        label = f"a batch from {self.source}"
        return (_checked(label, each, self.inputs, self._ranged, self.key) for each in batches)

    def _read(self) -> Iterator[Sample]:
        label, reader = None, Reader(self._stateless_inputs, self.profiles, self.key)
        most = MOST_GENERATED if is_generator(self.source) else None
        for label, arrays in itertools.islice(reader.read(self.source), most):
            given = [spec for spec in self.inputs if not spec.fed_by or spec.name in arrays]
            yield self._with_state(_checked(label, arrays, given, self._ranged, self.key))
        if label is None:
            raise RecipeError(
                f"{self.source} holds no samples",
                fix=reader.fix_for_empty(self.source),
                key=self.key,
            )

    def calibrating(self) -> Iterator[Sample]:
        """Yield the samples to calibrate on: all except those held out for the accuracy checks."""
        return (each for n, each in enumerate(self, 1) if n % HELD_OUT_EVERY or n > _LAST_HELD_OUT)

    def judging(self) -> Iterator[Sample]:
        """Yield the samples that are held out of calibration for the accuracy checks."""
        return itertools.islice(self, HELD_OUT_EVERY - 1, _LAST_HELD_OUT, HELD_OUT_EVERY)

    def held_out(self) -> list[Sample]:
        """Return the samples to check accuracy on, as a cached list of limited size.

        These are the samples held out of calibration, or all samples if there are fewer than four.
        """
        if isinstance(self.source, Media) and self._read_for != self.inputs:
            # Read media again, since the masks derived for them depend on the inputs' kinds.
            self._held_out, self._read_for = [], self.inputs
        if not self._held_out and not self.is_random:
            self._held_out = in_memory(self.judging()) or list(self)
        return self._held_out

    def judging_at(self, sizes: Sizes, seed: int) -> Arrays:
        """Return inputs of exactly these dimension sizes for an accuracy check.

        They are made from the samples held out of calibration, or are random if there is no `data`.
        """
        if self.is_random:
            arrays = generate(self.inputs, sizes, seed)
        else:
            fitted = fit(self.held_out(), self.inputs, sizes, start=seed)
            arrays = with_distinct_batch_items(fitted, self._stateless_inputs, seed)
        if self.reached:
            return arrays | state_values.resized(self.reached, self.inputs, sizes)
        return arrays

    def example_at(self, sizes: Sizes) -> Arrays:
        """Return inputs of these sizes to trace the model with."""
        if self.is_random:
            return generate(self.inputs, sizes, seed=0)
        return fit([next(iter(self))], self.inputs, sizes)

    @property
    def _stateless_inputs(self) -> list[TensorSpec]:
        return [spec for spec in self.inputs if not spec.fed_by]

    def _with_state(self, sample: Sample) -> Sample:
        if len(sample.arrays) == len(self.inputs):
            return sample
        sizes = corner(self.profiles[0] if self.profiles else {}, "min") | sample.sizes
        return Sample(sample.label, state_values.initial(self.inputs, sizes) | sample.arrays, sizes)


def in_memory(samples: Iterable[Sample]) -> list[Sample]:
    """Collect samples into a list, and stop once they take more than `MOST_BYTES_HELD` bytes."""
    held, size = [], 0
    for sample in samples:
        held.append(sample)
        if (size := size + sample.bytes) > MOST_BYTES_HELD:
            break
    return held


def _checked(
    label: str, arrays: Arrays, inputs: Sequence[TensorSpec], ranged: Collection[str], key: Key
) -> Sample:
    """Check a sample's dtypes and shapes against the model's inputs, and return it as a `Sample`.

    The size of each named dimension, such as `batch`, is worked out from the arrays' shapes.
    """

    def refuse(problem: str, fix: str | None = None) -> RecipeError:
        return RecipeError(f"{label}: {problem}", fix=fix, key=key)

    names = [spec.name for spec in inputs]
    if unknown := [name for name in arrays if name not in names]:
        raise refuse(f"the model has no input `{unknown[0]}`", suggest(unknown[0], names))
    found_sizes: list[tuple[TensorSpec, Any, int]] = []
    for spec in inputs:
        if spec.name not in arrays:
            raise refuse(f"it has no array for the input `{spec.name}`")
        array = arrays[spec.name]
        found = f"{array.dtype}{list(array.shape)}"
        if array.ndim == len(spec.shape) - 1:  # The sample was saved without its batch axis.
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
        pairs = (
            *zip(spec.shape, array.shape, strict=True),
            *zip(spec.values or (), array.flat, strict=False),
        )
        found_sizes += [(spec, wanted, int(size)) for wanted, size in pairs]
        if "float" in spec.dtype and np.isnan(array).any():
            raise refuse(f"`{spec.name}` holds NaN")
        if "float" in spec.dtype and np.isposinf(array).any():  # Masks may hold minus infinity.
            raise refuse(f"`{spec.name}` holds infinity")
    sizes = solve_sizes(((wanted, size) for _, wanted, size in found_sizes), ranged)
    for spec, wanted, size in found_sizes:
        names = names_in(wanted, ranged)
        if sizes.keys() >= set(names) and not math.isclose(exact_size(wanted, sizes), size):
            array, known = arrays[spec.name], (f"{name} is {sizes[name]}" for name in names)
            where = f", where {' and '.join(known)}" if names else ""
            raise refuse(f"it holds {array.dtype}{list(array.shape)} for {spec}{where}")
    return Sample(label, arrays, sizes)
