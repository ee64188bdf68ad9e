"""Makes values for the state inputs of a stateful model, such as an RNN's hidden state."""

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
    """Return the initial value of each state input at these sizes."""

    def values(spec: TensorSpec) -> Array:
        spread = np.broadcast_to(np.array(spec.initial or 0, spec.dtype), spec.shape_at(sizes))
        return spread if spec.kind == CACHE else spread.copy()

    return {spec.name: values(spec) for spec in inputs if spec.fed_by}


def as_initial(values: Array) -> Any:
    """Convert a state tensor's initial value to compact nested lists for the JSON manifest.

    Returns None if the tensor is all zeros.
    """
    values = collapsed(values)
    if not values.any():
        return None
    is_finite = np.isfinite(values)  # JSON has no infinity, so it is stored as a string.
    return np.where(is_finite, values.astype(object), values.astype(str).astype(object)).tolist()


def fed_back(inputs: Sequence[TensorSpec], outputs: Arrays) -> Arrays:
    """Return the state inputs for the next call, taken from this call's outputs."""
    return {spec.name: outputs[spec.fed_by] for spec in inputs if spec.fed_by}


def resized(state: Arrays, inputs: Sequence[TensorSpec], sizes: Sizes) -> Arrays:
    """Crop or repeat a stateful model's state tensors to the dimension sizes `sizes`.

    A tensor that is empty, or missing from `state`, gets its initial value.
    """
    fitted = initial(inputs, sizes)
    for name, start in fitted.items():
        if name in state and state[name].size:
            fitted[name] = wrapped(state[name], start.shape).copy()
    return fitted
