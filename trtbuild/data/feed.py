"""Maps a decoded image, text or recording to the inputs of a model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.data.generated import FREE_KINDS, MASKS, as_mask, counting
from trtbuild.errors import Key, RecipeError, listed
from trtbuild.profiles.optimization import round_up
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec

Labelled = Iterator[tuple[str, Arrays]]
"""An iterator of samples, each with a label that says where the sample came from."""
_USUAL_NAMES = ("pixel_values", "input_values", "input_features")
_FIX_FOR_UNFED_INPUT = (
    "give that input a `kind` or a `value` under `inputs`, or write a Python generator of "
    "samples and set `data: file.py:function`"
)


@dataclass(frozen=True)
class Feed:
    """Chooses which model input receives an image, text or audio file, and fills in the others.

    The other inputs, such as masks, lengths and position ids, are derived from the padding.
    """

    inputs: Sequence[TensorSpec]
    profiles: Sequence[Profile]
    key: Key

    def main(self, kind: str, ranks: Collection[int]) -> TensorSpec:
        """Return the model input that should receive the images or the audio, as `kind` says.

        A conventional name such as `pixel_values` wins. Otherwise it is the first suitable input
        whose rank is in `ranks`.
        """
        return min(self.candidates(kind, ranks), key=lambda spec: spec.name not in _USUAL_NAMES)

    def candidates(self, kind: str, ranks: Collection[int]) -> list[TensorSpec]:
        """Return the model inputs that could receive `kind` data: "images", "text" or "audio".

        Their rank must be in `ranks`. Raises RecipeError if there is no such input.
        """
        suitable = [spec for spec in self.inputs if len(spec.shape) in ranks]
        if kind == "text":
            suitable = [
                s for s in suitable if "int" in s.dtype and s.kind in (*FREE_KINDS, "indices")
            ]
        else:
            suitable = [spec for spec in suitable if spec.kind in FREE_KINDS]
        if not suitable:
            raise RecipeError(
                f"`{kind}` data needs an {'integer input' if kind == 'text' else 'input'} with "
                f"{' or '.join(map(str, ranks))} dimensions, but the model's inputs are "
                f"{listed(self.inputs)}",
                fix="write a Python generator of samples, and set `data: file.py:function`",
                key=self.key,
            )
        return suitable

    def longest(self, dimension: int | str | None) -> int | None:
        """Return the largest size that any profile allows for `dimension`, or None if unknown."""
        if isinstance(dimension, int):
            return dimension
        return max(
            (each[dimension].max for each in self.profiles if dimension in each), default=None
        )

    def room_for(self, dimension: int | str | None, length: int) -> int:
        """Return the smallest size of `dimension` that the profiles allow and that fits `length`.

        If `length` exceeds every profile, return the largest allowed size.
        """
        spans = (each[dimension] for each in self.profiles if dimension in each)
        sizes = (round_up(length, span) for span in spans if length <= span.max)
        return min(sizes, default=self.longest(dimension) or length)

    def completed(
        self, main: TensorSpec, made: Arrays, visible: Array | None = None, axis: int = -1
    ) -> Arrays:
        """Return an array for every model input, deriving the masks and lengths not in `made`.

        `made` holds the arrays that were read from a file, and `main` is the input that takes the
        image, tokens or audio. For a sequence, `visible` marks the positions that are not padding,
        and `axis` is the sequence axis of `main`. 1-D arrays are reshaped to fit their input.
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
    """Reshape a vector of per-position values to fit the input `spec`, with no batch axis.

    `dimension` is the sequence dimension. Returns None if the input needs more than a vector.
    """
    if len(spec.shape) < 2 or spec.kind == "lengths":
        return values
    if spec.shape[0] == dimension != spec.shape[1] and len(spec.shape) == 2:
        batch = spec.shape[1] if isinstance(spec.shape[1], int) else 1
        return values[:, np.newaxis].repeat(batch, 1)
    if any(size != 1 for size in spec.shape[1:-1]):
        return None
    return np.expand_dims(values, tuple(range(len(spec.shape) - 2)))
