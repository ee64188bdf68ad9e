"""Valid inputs that neither random nor typical samples reach, and on which converters go wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.data.generated import MASKS, as_mask, bounds_of, counting
from trtbuild.recipe.sizes import size_at
from trtbuild.records.graph import TensorSpec

Change = Callable[[TensorSpec, Array, Mapping[str, int]], Array | None]
"""Gives an input's new values, or None for one that it leaves as it is."""


def hardened(
    kind: str, arrays: Arrays, inputs: Sequence[TensorSpec], sizes: Mapping[str, int]
) -> Arrays | None:
    """An ordinary sample made into a hard one. None if the model has no input of that sort."""
    changed = {
        spec.name: np.asarray(values, spec.dtype)
        for spec in inputs
        if arrays[spec.name].size and spec.values is None
        if (values := HARD[kind](spec, arrays[spec.name], sizes)) is not None
    }
    is_new = any(not np.array_equal(values, arrays[name]) for name, values in changed.items())
    return arrays | changed if is_new else None


def _is_signal(spec: TensorSpec) -> bool:
    is_measured = "float" in spec.dtype or spec.dtype == "uint8"
    return is_measured and spec.kind in (None, "data", "integers")


def _blank(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    low, high = spec.range or (0, 0)
    return np.full_like(values, min(max(0, low), high)) if _is_signal(spec) else None


def _constant(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    """Few bits, so that its mean is exact and its variance is zero at every precision."""
    if not _is_signal(spec):
        return None
    ordered = np.sort(values, None).astype(np.float32)
    level = float(ordered[len(ordered) * 3 // 4].astype("bfloat16"))
    return np.full_like(values, np.clip(level, *spec.range or (-np.inf, np.inf)))


def _left_padded(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    """In a square mask the padding's own rows are hidden whole."""
    if spec.kind not in MASKS or not values.ndim:
        return None
    visible = np.arange(values.shape[-1]) >= values.shape[-1] // 2
    is_square = values.ndim > 2 and values.shape[-2] == values.shape[-1]
    visible = visible & visible[:, np.newaxis] if is_square else visible
    return as_mask(spec, np.broadcast_to(visible, values.shape))


def _unpadded(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    return as_mask(spec, np.ones(values.shape, bool)) if spec.kind in MASKS else None


def _all_masked(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    if spec.kind == "lengths":
        return np.zeros_like(values)
    return as_mask(spec, np.zeros(values.shape, bool)) if spec.kind in MASKS else None


def _short(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    if spec.kind != "lengths" or spec.of is None:
        return None
    return 1 + (np.arange(values.size).reshape(values.shape) + 2) % max(
        size_at(spec.of, sizes) - 1, 1
    )


def _far(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    low, high = bounds_of(spec)
    if spec.kind == "timesteps":
        return np.full_like(values, high - 1) if high > 1 else None
    if spec.kind != "positions":
        return None
    return counting(spec, values.shape, max(high - low - (values.shape or [1])[-1], 0))


HARD: dict[str, Change] = {
    "pair": lambda *_: None,  # only a source with a tokenizer can make one
    "blank": _blank,
    "constant": _constant,
    "left padded": _left_padded,
    "unpadded": _unpadded,
    "all masked": _all_masked,
    "short": _short,
    "far positions": _far,
}
FLAT = ("blank", "constant")
"""Those in which a normalization has nothing but rounding noise to scale up."""
