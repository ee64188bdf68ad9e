"""Attributes that TensorRT's parser ignores, or gives another default than ONNX does."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule


@rule("Trilu")
def upper_triangle_spelt_out(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return None if "upper" in node.attrs else op.again(node, upper=1)


@rule("MeanVarianceNormalization")
def normalized_axes_spelt_out(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Without them, ONNX's own checker rejects the op."""
    return None if "axes" in node.attrs else op.again(node, axes=[0, 2, 3])


@rule("Slice")
def steps_spelt_out(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """TensorRT-RTX assumes one step for each axis of the data, not for each that is sliced."""
    starts = node.inputs[1] if len(node.inputs) == 4 else None
    if starts is None or context.target.flavor != "rtx" or not walk.is_static(starts.shape):
        return None
    return op.again(node, *node.inputs, op.like(starts, np.ones(starts.shape)))


@rule("Loop")
def loop_condition_spelt_out(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """A body may pass on a condition that the Loop does not have."""
    body = node.attrs["body"]
    if walk.optional(node, 1) is not None or not body.inputs[1].outputs:
        return None
    body.outputs[0] = body.inputs[1]  # with no condition, the body's own is ignored
    return op.again(node, node.inputs[0], np.array(True), *node.inputs[2:])


@rule("GRU", "LSTM", "RNN")
def batch_first_as_transposes(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if not node.attrs.get("layout"):
        return None
    inputs = [
        op.Transpose(tensor, perm=[1, 0, 2]) if index in (0, 5, 6) and tensor.name else tensor
        for index, tensor in enumerate(node.inputs)
    ]
    steps, *states = op.again(node, *inputs, layout=None)
    states = [op.Transpose(state, perm=[1, 0, 2]) for state in states]
    return op.Transpose(steps, perm=[2, 0, 1, 3]), *states


patch = rewriting(
    upper_triangle_spelt_out,
    normalized_axes_spelt_out,
    steps_spelt_out,
    loop_condition_spelt_out,
    batch_first_as_transposes,
)
