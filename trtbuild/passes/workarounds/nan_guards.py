"""Moves a cast to 16 bits in front of the NaN guard that follows attention's Softmax.

torch exports attention with `Where(IsNaN(weights), 0, weights)`, for fully masked rows. If that is
in fp32 and the matmuls around it are in 16 bits, TensorRT-RTX 1.6 and 1.7 fail as they fuse the
attention. Casting first changes no value. Mainline TensorRT fuses attention with the same compiler,
so it gets the workaround too.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.speed.fuse_attention import nan_guard
from trtbuild.targets.table import HALF


@rule("Cast")
def cast_before_the_guard(node: gs.Node, op: Formula, context: Context) -> Replacement:
    guard = nan_guard(node.inputs[0])
    if guard is None or not walk.is_dtype(node.outputs[0], *HALF):
        return None
    if not walk.producer(guard.inputs[2], "Softmax"):
        return None
    weights = op.cast(guard.inputs[2], walk.dtype_of(node.outputs[0]))
    return op.Where(op.IsNaN(weights), 0.0, weights)


avoid = rewriting(cast_before_the_guard)
