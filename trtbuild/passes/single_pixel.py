"""Keeps a convolution from having one output pixel in all, unless it always has.

TensorRT-RTX picks a kernel on a context's first run, and keeps it. The one that it picks for a
single pixel gives NaN at every other shape.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.shapes import ShapeMismatch, Trace
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.profiles.optimization import corner


def avoid(graph: gs.Graph, context: Context) -> None:
    if not any(node.op == "Conv" for node in walk.nodes(graph)):
        return
    try:
        ends = [
            [Trace.of(graph, context.inputs, corner(profile, end)) for end in ("min", "max")]
            for profile in context.profiles
        ]
    except ShapeMismatch:  # the checks that follow say which dimension is at fault
        return

    @rule("Conv")
    def spare_column(node: gs.Node, op: Ops, context: Context) -> Replacement:
        result = node.outputs[0]
        if not any(_pixels(low, result) == 1 != _pixels(high, result) for low, high in ends):
            return None
        if node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            raise Decline("its padding is automatic")
        rank = len(node.inputs[1].shape)
        pads = list(node.attrs.get("pads", [0] * 2 * (rank - 2)))
        pads[-1] += node.attrs.get("strides", [1])[-1]
        wider = op.Conv(*node.inputs, **node.attrs | {"pads": pads, "auto_pad": None})
        return op.Slice(wider, [0], [-1], [rank - 1])

    rewriting(spare_column)(graph, context)


def _pixels(trace: Trace, result: gs.Tensor) -> int | None:
    shape = trace.shape(result)
    return None if shape is None else shape[0] * math.prod(shape[2:])
