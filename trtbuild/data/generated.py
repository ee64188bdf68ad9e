"""Random inputs, for a recipe that has no `data`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.records.graph import TensorSpec


def generate(inputs: Sequence[TensorSpec], sizes: Mapping[str, int], seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    return {spec.name: _values(spec, sizes, rng) for spec in inputs}


def shape_tensor(spec: TensorSpec, sizes: Mapping[str, int]) -> Array:
    return np.array(spec.values_at(sizes), spec.dtype).reshape(spec.shape_at(sizes))


def _values(spec: TensorSpec, sizes: Mapping[str, int], rng: np.random.Generator) -> Array:
    if spec.values is not None:
        return shape_tensor(spec, sizes)
    shape = spec.shape_at(sizes)
    if "float" in spec.dtype:
        if spec.range is None:
            return np.asarray(rng.standard_normal(shape, np.float32), spec.dtype)
        low, high = spec.range
        return np.asarray(low + (high - low) * rng.random(shape, np.float32), spec.dtype)
    low, high = spec.range or (0, 256 if spec.dtype == "uint8" else 2)
    first = math.ceil(low)
    values = np.asarray(rng.integers(first, max(math.ceil(high), first + 1), shape), spec.dtype)
    if spec.name.endswith("attention_mask") and (low, high) == (0, 2) and values.ndim:
        values[..., :1] = 1  # no tokenizer makes a sequence that is all padding
    return values
