"""Finds the first tensor at which a rewritten graph differs from the original."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy import metrics
from trtbuild.accuracy.cpu.emulation import session_for_tensors
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.data import Array, Arrays
from trtbuild.graph import walk
from trtbuild.graph.origins import Origins, describe
from trtbuild.graph.sizes.shapes import Trace

_MOST_ELEMENTS = 1 << 26  # One run compares about this many elements, to bound the memory.


def first_mismatch(
    before: gs.Graph,
    after: gs.Graph,
    inputs: Arrays,
    trace: Trace,
    tolerance: float,
    origins: Origins,
) -> str | None:
    """Describe the first tensor that differs between the two graphs, or return None.

    Tensors are paired by name. `trace` gives the tensor shapes of `before`.
    """
    kept = {tensor.name for node in after.nodes for tensor in node.outputs}
    shared = [
        tensor
        for node in before.nodes
        for tensor in node.outputs
        if tensor.name and tensor.name in kept and walk.dtype_of(tensor) is not None
    ]
    for chunk in progress.track("looking for the first wrong tensor", list(_chunks(shared, trace))):
        names = [tensor.name for tensor in chunk]
        try:
            expected, actual = (
                session_for_tensors(graph, names)(inputs) for graph in (before, after)
            )
        except (CannotLoad, RunFailed):
            return None
        for tensor in chunk:
            if problem := _problem(actual[tensor.name], expected[tensor.name], tolerance):
                producer = describe(tensor.inputs[0], origins)
                return (
                    f"the first tensor that differs is `{tensor.name}`, of {producer}: it {problem}"
                )
    return None


def _chunks(tensors: list[gs.Tensor], trace: Trace) -> Iterator[list[gs.Tensor]]:
    chunk, size = [], 0
    for tensor in tensors:
        chunk.append(tensor)
        if (size := size + trace.elements(tensor)) > _MOST_ELEMENTS or tensor is tensors[-1]:
            yield chunk
            chunk, size = [], 0


def _problem(actual: Array, expected: Array, tolerance: float) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    if expected.dtype.kind in "biu":
        fraction = metrics.mismatch_fraction(actual, expected)
        return f"differs in {fraction:.1%} of its integers" if fraction > tolerance else None
    if expected.dtype.kind != "f":
        return None
    finite = np.isfinite(expected)
    actual, expected = actual[finite].astype(float), expected[finite].astype(float)
    if np.isinf(actual).any():
        return f"overflows, where it should reach {np.abs(expected).max():.3g}"
    if np.isnan(actual).any():
        return "holds NaN"
    if expected.any() and not actual.any():
        return f"is all zeros, where it should reach {np.abs(expected).max():.3g}"
    error = metrics.relative_error(actual, expected)
    return f"is off by {error:.3g}" if error > tolerance else None
