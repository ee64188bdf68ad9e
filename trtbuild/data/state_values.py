"""Values for the inputs that are state: those that a stream starts with, and those it reaches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.data.arrays import collapsed, wrapped
from trtbuild.profiles.optimization import Sizes
from trtbuild.records.generation import CACHE
from trtbuild.records.graph import TensorSpec


def initial(inputs: Sequence[TensorSpec], sizes: Sizes) -> Arrays:
    def values(spec: TensorSpec) -> Array:
        spread = np.broadcast_to(np.array(spec.initial or 0, spec.dtype), spec.shape_at(sizes))
        return spread if spec.kind == CACHE else spread.copy()

    return {spec.name: values(spec) for spec in inputs if spec.fed_by}


def as_initial(values: Array) -> Any:
    """Nested lists for the manifest, with a length of 1 along each axis that only repeats."""
    values = collapsed(values)
    if not values.any():
        return None
    is_finite = np.isfinite(values)  # JSON has no infinity, and numpy reads it from a text
    return np.where(is_finite, values.astype(object), values.astype(str).astype(object)).tolist()


def fed_back(inputs: Sequence[TensorSpec], outputs: Arrays) -> Arrays:
    """The state of the next call."""
    return {spec.name: outputs[spec.fed_by] for spec in inputs if spec.fed_by}


def resized(state: Arrays, inputs: Sequence[TensorSpec], sizes: Sizes) -> Arrays:
    """A state that the model has reached, cut or repeated to other sizes."""
    fitted = initial(inputs, sizes)
    for name, start in fitted.items():
        if name in state and state[name].size:
            fitted[name] = wrapped(state[name], start.shape).copy()
    return fitted
