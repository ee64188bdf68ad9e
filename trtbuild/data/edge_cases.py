"""Makes edge cases: valid but unusual inputs, such as all zeros, that expose conversion bugs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.data.generated import FREE_KINDS, MASKS, as_mask, bounds_of, counting
from trtbuild.recipe.dim_expressions import size_at
from trtbuild.records.graph import TensorSpec

Change = Callable[[TensorSpec, Array, Mapping[str, int]], Array | None]
"""A function that returns an input's values for an edge case, or None to leave it unchanged."""
_END_EVERY = 13  # A prime stride cannot line up with the channels.
_QUIET = 2.0**-12
_LARGE = 1_700_000_000
OTHER_BRANCH = "other branch"


def make_edge_case(
    kind: str, arrays: Arrays, inputs: Sequence[TensorSpec], sizes: Mapping[str, int]
) -> Arrays | None:
    """Turn an ordinary sample into the edge case named `kind`, such as "blank" or "all masked".

    Returns None if that edge case would change none of the inputs.
    """
    if kind == "unlike masks":  # Left-pad every second mask, so that the masks differ.
        inputs = [spec for spec in inputs if spec.kind in MASKS][1::2]
    changed = {
        spec.name: np.asarray(values, spec.dtype)
        for spec in inputs
        if arrays[spec.name].size and spec.values is None
        if (values := EDGE_CASES[kind](spec, arrays[spec.name], sizes)) is not None
    }
    is_new = any(not np.array_equal(values, arrays[name]) for name, values in changed.items())
    return arrays | changed if is_new else None


def _is_signal(spec: TensorSpec) -> bool:
    has_data_dtype = "float" in spec.dtype or spec.dtype == "uint8"
    return has_data_dtype and spec.kind in FREE_KINDS


def _blank(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    low, high = spec.range or (0, 0)
    return np.full_like(values, min(max(0, low), high)) if _is_signal(spec) else None


def _constant(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    """Fill a data input, such as an image, with one value. Return None for masks, ids and the like.

    The value is exact in bf16, so the input's variance is zero at every precision.
    """
    if not _is_signal(spec):
        return None
    ordered = np.sort(values, None).astype(np.float32)
    level = float(ordered[len(ordered) * 3 // 4].astype("bfloat16"))
    return np.full_like(values, np.clip(level, *spec.range or (-np.inf, np.inf)))


def _left_padded(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    """Return a mask that hides the first half of the sequence, or None if `spec` is not a mask.

    In a square attention mask, the first half of both the rows and the columns is hidden.
    """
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
    longest = max(size_at(spec.of, sizes) - 1, 1)
    return 1 + (np.arange(values.size).reshape(values.shape) + 2) % longest


def _far(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    low, high = bounds_of(spec)
    if spec.kind == "timesteps":
        return np.full_like(values, high - 1) if high > 1 else None
    if spec.kind != "positions":
        return None
    return counting(spec, values.shape, max(high - low - (values.shape or [1])[-1], 0))


def _range_ends(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    """Overwrite some elements with the input's highest valid value, and others with its lowest."""
    low: float
    high: float
    if spec.kind == "indices" and spec.of is not None:
        low, high = 0, max(size_at(spec.of, sizes) - 1, 0)
    elif spec.range is None or spec.kind not in FREE_KINDS:
        return None
    elif "float" in spec.dtype and spec.kind != "integers":
        low, high = spec.range
    else:
        low, high = bounds_of(spec)[0], bounds_of(spec)[1] - 1
    ends = values.flatten()
    ends[1::_END_EVERY], ends[::_END_EVERY] = low, high
    return ends.reshape(values.shape)


def _unsorted(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    """Return sequence lengths in unsorted order (short, full, medium) for a `lengths` input."""
    if spec.kind != "lengths" or spec.of is None or values.size < 2:
        return None
    longest = size_at(spec.of, sizes)
    return np.resize([max(longest // 3, 1), longest, max(longest // 2, 1)], values.shape)


def _quiet(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    return values * _QUIET if "float" in spec.dtype else None


def _bytes(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    if spec.dtype in ("bool", "uint8"):
        return None
    end = 128 if spec.dtype == "int8" else 256
    return np.random.default_rng(1).integers(end, size=values.shape)


def _large(spec: TensorSpec, values: Array, sizes: Mapping[str, int]) -> Array | None:
    """Return integers as large as Unix times, which fit int32 but round together in float32."""
    if spec.dtype not in ("int32", "int64", "uint32", "uint64"):
        return None
    return _LARGE + np.random.default_rng(1).integers(1000, size=values.shape)


SCALE_GUESSES: dict[str, Change] = {"quiet": _quiet, "0 to 255": _bytes, "large integers": _large}
"""The edge cases that try very small or large values, for an input whose real magnitude is unknown
because the recipe gives no `data`, `range` or `kind`."""
EDGE_CASES: dict[str, Change] = {
    "blank": _blank,
    "constant": _constant,
    "left padded": _left_padded,
    "unpadded": _unpadded,
    "all masked": _all_masked,
    "short": _short,
    "far positions": _far,
    "range ends": _range_ends,
    "unsorted": _unsorted,
    "unlike masks": _left_padded,
    # The next two kinds get their values elsewhere. Random values replace a sample that the model
    # rejects once it is resized, and a search finds values that take another branch of the model.
    "generated": lambda *_: None,
    OTHER_BRANCH: lambda *_: None,
    **SCALE_GUESSES,
}
FLAT = ("blank", "constant")
"""The edge cases with zero variance, on which a normalization amplifies rounding noise."""
