"""Derives input shapes, profiles and samples for each graph of a model that is split in several.

They come from the intermediate tensors seen in runs of the whole model.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.data import Arrays
from trtbuild.data.samples import MOST_BYTES_HELD
from trtbuild.errors import ModelError
from trtbuild.profiles.optimization import Sizes
from trtbuild.recipe.dim_expressions import names_in
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec
from trtbuild.records.stages import SAMPLES

MOST_SAMPLES = 256


def write_samples(
    folder: Path, inputs: Mapping[str, Sequence[str]], samples: Iterable[Arrays]
) -> None:
    """Save sample inputs as .npz files for each part (sub-graph) of a split model.

    `inputs` maps the name of each part to the names of its inputs.
    """
    for part in inputs:
        (folder / part / SAMPLES).mkdir(parents=True)
    size = 0
    for number, tensors in enumerate(samples):
        for part, names in inputs.items():
            arrays: dict[str, Any] = {name: tensors[name] for name in names}
            np.savez(folder / part / SAMPLES / f"{number:04}.npz", **arrays)
            size += sum(each.nbytes for each in arrays.values())
        if size > MOST_BYTES_HELD:
            return


def restricted(profiles: Sequence[Profile], inputs: Sequence[TensorSpec]) -> tuple[Profile, ...]:
    """Return the profiles with only the dimensions that these inputs use."""
    ranged = {name for profile in profiles for name in profile}
    used = {name for spec in inputs for text in spec.dimensions for name in names_in(text, ranged)}
    return tuple({name: span for name, span in each.items() if name in used} for each in profiles)


def observed(name: str, seen: Sequence[tuple[Sizes, Arrays]]) -> TensorSpec:
    """Infer the spec of the tensor `name`, which one graph of a split model passes to the next.

    `seen` holds the dimension sizes and the tensors of several runs. Each axis must be constant, or
    a linear function of one dimension.
    """
    points, shape = [sizes for sizes, _ in seen], []
    for axis, sizes in enumerate(zip(*(arrays[name].shape for _, arrays in seen), strict=True)):
        if (size := _formula(sizes, points)) is None:
            raise ModelError(
                f"`{name}` passes between two parts of the model, but the size of its axis {axis} "
                "is not a linear function of one profile dimension",
                fix="set the dimension that this axis depends on to one size, or give it a `step`",
                key=("profiles",),
            )
        shape.append(size)
    return TensorSpec(name=name, dtype=seen[0][1][name].dtype.name, shape=tuple(shape), kind="data")


def _formula(sizes: Sequence[int], points: Sequence[Sizes]) -> int | str | None:
    """Express an axis's observed `sizes` as a constant, or as a formula such as `length * 2 + 1`.

    `points` holds the named dimensions' sizes in the same runs. Returns None if no formula fits.
    """
    if len(set(sizes)) == 1:
        return sizes[0]
    found = []
    for name in points[0]:
        pairs = sorted({(point[name], size) for point, size in zip(points, sizes, strict=True)})
        (low, least), (high, most) = pairs[0], pairs[-1]
        factor = Fraction(most - least, high - low) if high > low else Fraction(0)
        offset = least - factor * low
        if (
            factor > 0
            and offset.denominator == 1
            and all(factor * x + offset == y for x, y in pairs)
        ):
            scaled = name if factor == 1 else f"{name} * {factor}".replace("/", " / ")
            found.append(f"{scaled} {'+-'[offset < 0]} {abs(offset)}" if offset else scaled)
    return min(found, key=len, default=None)
