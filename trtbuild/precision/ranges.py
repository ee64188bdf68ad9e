"""Measures the largest magnitude of every fp32 tensor, one sample at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.session import Session
from trtbuild.data import Arrays
from trtbuild.graph import skeleton, walk
from trtbuild.graph.ops import Ops

_SAME_RANGE = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def measure(
    graph: gs.Graph, samples: Iterable[Arrays], masked: Collection[str] = ()
) -> dict[str, float]:
    """By tensor name. Infinity in a `masked` tensor is meant, and does not count.

    The reductions are nodes of the graph, so that no activation outlives its own layer.
    """
    probed = skeleton.copy(graph)
    floats = [t for t in walk.tensors(probed) if walk.is_dtype(t, np.float32)]
    aliases = {n.outputs[0].name: n.inputs[0].name for n in probed.nodes if n.op in _SAME_RANGE}
    probes: dict[str, gs.Tensor] = {}
    layers, probed.nodes = probed.nodes, []
    for node in (None, *layers):
        probed.nodes += [node] if node else []
        for tensor in node.outputs if node else probed.inputs:
            if walk.is_dtype(tensor, np.float32) and tensor.name not in aliases:
                probes[tensor.name] = _probe(probed, tensor, tensor.name in masked)
    ranges = {t.name: _largest_finite(t.values) for t in floats if isinstance(t, gs.Constant)}
    if probes:
        probed.outputs = list(probes.values())
        walk.tidy(probed)
        session = Session(emulated(probed))
        largest = np.zeros(len(probes))
        for done, sample in enumerate(samples):
            progress.step("measuring ranges", done)
            found = np.array(list(session(sample).values()))
            largest = np.maximum(largest, np.nan_to_num(found, nan=np.inf, posinf=np.inf))
        ranges |= dict(zip(probes, largest.tolist(), strict=True))
    for name, source in aliases.items():
        if source in ranges:
            ranges[name] = ranges[source]
    return ranges


def _probe(graph: gs.Graph, tensor: gs.Tensor, masked: bool) -> gs.Tensor:
    op = Ops(graph, f"{tensor.name}/range")
    if masked:
        tensor = op.Where(op.IsInf(tensor), 0.0, tensor)
    largest = op.Max(op.ReduceMax(tensor, keepdims=0), op.Neg(op.ReduceMin(tensor, keepdims=0)))
    largest.dtype, largest.shape = np.dtype(np.float32), []
    return largest


def _largest_finite(values: np.ndarray) -> float:
    finite = np.isfinite(values)
    return float(max(values.max(initial=0, where=finite), -values.min(initial=0, where=finite)))
