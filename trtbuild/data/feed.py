"""Hands what was made of a picture, a sentence or a sound to the inputs of a model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.data.generated import MASKS, as_mask, counting
from trtbuild.errors import Key, RecipeError, listed
from trtbuild.recipe.model import Profile
from trtbuild.records.graph import TensorSpec

Labelled = Iterator[tuple[str, Arrays]]
"""Samples, each with a label that says where it is from."""
_USUAL_NAMES = ("input_ids", "pixel_values", "input_values", "input_features")
_OTHERWISE = "give it a `kind` or a `value`, or write a generator and name it as `file.py:function`"


@dataclass(frozen=True)
class Feed:
    inputs: Sequence[TensorSpec]
    profiles: Sequence[Profile]
    key: Key

    def main(self, kind: str, ranks: Collection[int]) -> TensorSpec:
        """The input that takes the content: one with a usual name, or else the first that can."""
        able = [
            spec
            for spec in self.inputs
            if len(spec.shape) in ranks
            and spec.kind in (None, "data", "integers")
            and (kind != "text" or "int" in spec.dtype)
        ]
        if not able:
            raise RecipeError(
                f"`{kind}` feeds an {'integer ' * (kind == 'text')}input of "
                f"{' or '.join(map(str, ranks))} dimensions, and the model has "
                f"{listed(self.inputs)}",
                fix="write a generator, and name it as `file.py:function`",
                key=self.key,
            )
        return min(able, key=lambda spec: spec.name not in _USUAL_NAMES)

    def longest(self, dimension: int | str | None) -> int | None:
        if isinstance(dimension, int):
            return dimension
        return max(
            (each[dimension].max for each in self.profiles if dimension in each), default=None
        )

    def room_for(self, dimension: int | str | None, length: int) -> int:
        """The smallest size that the plan takes and that holds `length`, or else the largest."""
        spans = (each[dimension] for each in self.profiles if dimension in each)
        sizes = (
            max(span.min, length + (span.min - length) % span.step)
            for span in spans
            if length <= span.max
        )
        return min(sizes, default=self.longest(dimension) or length)

    def completed(self, main: TensorSpec, made: Arrays, visible: Array | None = None) -> Arrays:
        """Every input, from `made` by its name or else from its kind.

        `visible` marks the places of a sequence that are no padding.
        """
        arrays = {}
        for spec in self.inputs:
            values = made[spec.name] if spec.name in made else self._derived(spec, visible)
            if values is None:
                raise RecipeError(
                    f"these samples feed `{main.name}`, and hold nothing for {spec}",
                    fix=_OTHERWISE,
                    key=self.key,
                )
            arrays[spec.name] = np.ascontiguousarray(values, spec.dtype)
        return arrays

    @staticmethod
    def _derived(spec: TensorSpec, visible: Array | None) -> Array | None:
        if visible is None:
            return None
        if spec.kind == "lengths":
            return visible.sum().reshape([1] * len(spec.shape))
        if spec.kind in MASKS and len(spec.shape) <= 2:
            return as_mask(spec, visible)
        if spec.kind == "positions" and len(spec.shape) <= 2:
            return counting(spec, visible.shape, 0)
        return None
