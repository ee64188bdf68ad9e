"""Generates random inputs that are valid for their role, such as masks, lengths or indices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from trtbuild.data import Array, Arrays, state_values
from trtbuild.recipe.dim_expressions import size_at
from trtbuild.records.graph import TensorSpec

MASKS = ("mask", "padding", "bias")
FREE_KINDS = (None, "data", "integers")
"""The kinds of input whose values follow no rule, unlike those of a mask or of lengths."""
DEFAULT_LIMITS = {"positions": 4096, "timesteps": 1000}
_HIDING_BIAS = -1e4


def generate(inputs: Sequence[TensorSpec], sizes: Mapping[str, int], seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    return {spec.name: np.asarray(_values(spec, sizes, rng, seed), spec.dtype) for spec in inputs}


def shape_tensor(spec: TensorSpec, sizes: Mapping[str, int]) -> Array:
    return np.array(spec.values_at(sizes), spec.dtype).reshape(spec.shape_at(sizes))


def as_mask(spec: TensorSpec, visible: Array) -> Array:
    """Convert a boolean array, True where a position is not masked, to values for a mask input.

    The input's `kind` sets the convention: `mask` is 1 where visible, `padding` is 1 where hidden,
    and `bias` is a large negative number where hidden.
    """
    if spec.kind == "bias":
        return np.where(visible, 0, _HIDING_BIAS).astype(spec.dtype)
    return (~visible if spec.kind == "padding" else visible).astype(spec.dtype)


def visible_in(spec: TensorSpec, mask: Array) -> Array:
    """Convert a mask input's values to a boolean array, True where a position is not masked."""
    return mask > _HIDING_BIAS / 2 if spec.kind == "bias" else (mask == 0) == (spec.kind != "mask")


def bounds_of(spec: TensorSpec) -> tuple[int, int]:
    """Return the half-open range (low, high) of the integers that an input may hold."""
    usual = 256 if spec.dtype == "uint8" or spec.kind == "integers" else 2
    low, high = spec.range or (0, DEFAULT_LIMITS.get(spec.kind or "", usual))
    return math.ceil(low), max(math.ceil(high), math.ceil(low) + 1)


def counting(spec: TensorSpec, shape: tuple[int, ...], starts: Array | int) -> Array:
    """Return position ids that count up along the last axis.

    They begin at the input's lowest valid id plus the offset `starts`, and wrap around at its
    limit.
    """
    low, high = bounds_of(spec)
    steps = np.arange(shape[-1]) if shape else 0
    return np.broadcast_to(low + (starts + steps) % (high - low), shape).astype(spec.dtype)


def _values(
    spec: TensorSpec, sizes: Mapping[str, int], rng: np.random.Generator, seed: int
) -> Array:
    if spec.fed_by:
        return state_values.initial([spec], dict(sizes))[spec.name]
    if spec.values is not None:
        return shape_tensor(spec, sizes)
    shape, (low, high) = spec.shape_at(sizes), bounds_of(spec)
    extent = 0 if spec.of is None else size_at(spec.of, sizes)
    if not math.prod(shape):
        return np.zeros(shape)
    match spec.kind:
        case "mask" | "padding" | "bias":
            return as_mask(spec, _padded_on_the_right(shape, seed))
        case "positions":
            room = max(1, min(high - low - (shape or [1])[-1], 64))
            return counting(spec, shape, rng.integers(room, size=(*shape[:-1], 1)[: len(shape)]))
        case "lengths":  # Packed sequences need descending lengths, with the first at full length.
            lengths = np.sort(rng.integers(min(1, extent), extent + 1, math.prod(shape)))[::-1]
            return np.append(extent, lengths[1:]).reshape(shape)
        case "offsets" | "boundaries":
            return _offsets(shape, extent, rng, has_end=spec.kind == "boundaries")
        case "indices":
            return rng.integers(max(extent, 1), size=shape)
        case "timesteps" if "float" in spec.dtype and not spec.range:
            return rng.uniform(low, high, shape)
    if "float" not in spec.dtype or spec.kind == "integers":
        return rng.integers(low, high, shape)
    if spec.range is None:
        return rng.standard_normal(shape, np.float32)
    return spec.range[0] + (spec.range[1] - spec.range[0]) * rng.random(shape, np.float32)


def _padded_on_the_right(shape: tuple[int, ...], seed: int) -> Array:
    """Return a random boolean mask with padding on the right.

    It depends only on `shape` and `seed`, so two mask inputs of the same shape get the same mask.
    """
    rng, length = np.random.default_rng([seed, 1]), (shape or [1])[-1]
    ends = 1 + rng.random(shape[0] if len(shape) > 1 else 1) * (length - 1)
    ends[1::3] = length
    visible = np.arange(length) < ends.astype(int).reshape(-1, *[1] * (len(shape) - 1))
    if len(shape) > 2:  # Attention masks and image masks also vary from row to row.
        visible = visible & ((rng.random(shape) < 0.75) | (np.arange(length) == 0))
    return np.broadcast_to(visible, shape or (1,)).reshape(shape)


def _offsets(
    shape: tuple[int, ...], items: int, rng: np.random.Generator, *, has_end: bool
) -> Array:
    """Return random sorted offsets that split `items` elements into bags, as for EmbeddingBag.

    No bag is empty if there are enough elements. With `has_end`, the last offset is `items`.
    """
    cuts = max(math.prod(shape) - 1 - has_end, 0)
    inner = np.resize(rng.permutation(np.arange(1, items)), cuts)
    return np.concatenate([[0], np.sort(inner), [items]])[: math.prod(shape)].reshape(shape)
