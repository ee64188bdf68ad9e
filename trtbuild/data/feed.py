"""Maps a decoded image, text or recording to the inputs of a model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.data.generated import MASKS, as_mask, counting
from trtbuild.errors import Key, RecipeError, listed
from trtbuild.profiles.optimization import round_up
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec

Labelled = Iterator[tuple[str, Arrays]]
"""An iterator of samples, each with a label that says where the sample came from."""
_USUAL_NAMES = ("pixel_values", "input_values", "input_features")
_FREE_KINDS = (None, "data", "integers")
_FIX_FOR_UNFED_INPUT = (
    "give it a `kind` or a `value`, or write a generator and name it as `file.py:function`"
)


@dataclass(frozen=True)
class Feed:
    """Chooses the input that takes the content, and derives others such as masks and lengths."""

    inputs: Sequence[TensorSpec]
    profiles: Sequence[Profile]
    key: Key

    def main(self, kind: str, ranks: Collection[int]) -> TensorSpec:
        """Return the input for the content: one with a usual name, or else the first that fits."""
        return min(self.candidates(kind, ranks), key=lambda spec: spec.name not in _USUAL_NAMES)

    def candidates(self, kind: str, ranks: Collection[int]) -> list[TensorSpec]:
        """Return the inputs that could take this kind of file. There is at least one."""
        suitable = [spec for spec in self.inputs if len(spec.shape) in ranks]
        if kind == "text":
            suitable = [
                s for s in suitable if "int" in s.dtype and s.kind in (*_FREE_KINDS, "indices")
            ]
        else:
            suitable = [spec for spec in suitable if spec.kind in _FREE_KINDS]
        if not suitable:
            raise RecipeError(
                f"`{kind}` feeds an {'integer input' if kind == 'text' else 'input'} of "
                f"{' or '.join(map(str, ranks))} dimensions, and the model has "
                f"{listed(self.inputs)}",
                fix="write a generator, and name it as `file.py:function`",
                key=self.key,
            )
        return suitable

    def longest(self, dimension: int | str | None) -> int | None:
        """Return the largest size that the plan takes, or None if no profile has this name."""
        if isinstance(dimension, int):
            return dimension
        return max(
            (each[dimension].max for each in self.profiles if dimension in each), default=None
        )

    def room_for(self, dimension: int | str | None, length: int) -> int:
        """Return the smallest allowed size that is at least `length`, or else the largest size."""
        spans = (each[dimension] for each in self.profiles if dimension in each)
        sizes = (round_up(length, span) for span in spans if length <= span.max)
        return min(sizes, default=self.longest(dimension) or length)

    def completed(
        self, main: TensorSpec, made: Arrays, visible: Array | None = None, axis: int = -1
    ) -> Arrays:
        """Return values for every input: taken from `made`, or else derived from the input's kind.

        For a sequence, `visible` marks the positions that are not padding, and `axis` is the
        sequence axis of `main`. Vectors in `made` are laid out along that dimension.
        """
        arrays = {}
        for spec in self.inputs:
            values = made.get(spec.name)
            if visible is not None:
                values = _derived(spec, visible) if values is None else values
                if values is not None and values.ndim == 1:
                    values = _along(main.shape[axis], values, spec)
            if values is None:
                raise RecipeError(
                    f"these samples provide `{main.name}`, but the model also needs {spec}",
                    fix=_FIX_FOR_UNFED_INPUT,
                    key=self.key,
                )
            arrays[spec.name] = np.asarray(values, spec.dtype, order="C")
        return arrays


def is_batch(size: int | str | None) -> bool:
    """Return whether a dimension has a usual name for the batch, such as `batch` or `N`."""
    return "batch" in str(size).lower() or size in ("N", "n", "B", "b")


def _derived(spec: TensorSpec, visible: Array) -> Array | None:
    if spec.kind == "lengths":
        return np.full([1] * max(len(spec.shape) - 1, 0), visible.sum())
    if spec.kind in MASKS:
        return as_mask(spec, visible)
    if spec.kind == "positions":
        return counting(spec, visible.shape, 0)
    return visible if spec.name == "attention_mask" else None


def _along(dimension: int | str | None, values: Array, spec: TensorSpec) -> Array | None:
    """Reshape a vector to fit the input, without a leading batch axis, or return None."""
    if len(spec.shape) < 2 or spec.kind == "lengths":
        return values
    if spec.shape[0] == dimension != spec.shape[1] and len(spec.shape) == 2:
        batch = spec.shape[1] if isinstance(spec.shape[1], int) else 1
        return values[:, np.newaxis].repeat(batch, 1)
    if any(size != 1 for size in spec.shape[1:-1]):
        return None
    return np.expand_dims(values, tuple(range(len(spec.shape) - 2)))
