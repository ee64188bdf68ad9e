"""Makes explicit the attributes that TensorRT's parser ignores or gives the wrong default."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, is_rtx, rewriting, rule


@rule("Trilu")
def explicit_upper_triangle(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return None if "upper" in node.attrs else op.clone(node, upper=1)


@rule("MeanVarianceNormalization")
def explicit_normalized_axes(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Set the default `axes` explicitly, since ONNX's checker rejects the op without them."""
    return None if "axes" in node.attrs else op.clone(node, axes=[0, 2, 3])


@rule("Slice")
def explicit_steps(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Give a Slice an explicit `steps` input of ones, on TensorRT-RTX.

    TensorRT-RTX's default has one step for each axis of the data, but ONNX requires one for each
    sliced axis.
    """
    starts = node.inputs[1] if len(node.inputs) == 4 else None
    if starts is None or not is_rtx(context.target) or not walk.is_static(starts.shape):
        return None
    return op.clone(node, *node.inputs, op.like(starts, np.ones(starts.shape)))


@rule("Loop")
def explicit_loop_condition(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Give a Loop a constant true `cond` input, if that input is omitted but the body reads it."""
    body = node.attrs["body"]
    if walk.optional(node, 1) is not None or not body.inputs[1].outputs:
        return None
    body.outputs[0] = body.inputs[1]  # ONNX ignores the body's condition if the Loop has none.
    return op.clone(node, node.inputs[0], np.array(True), *node.inputs[2:])


@rule("GRU", "LSTM", "RNN")
def batch_first_as_transposes(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if not node.attrs.get("layout"):
        return None
    inputs = [
        op.Transpose(tensor, perm=[1, 0, 2]) if index in (0, 5, 6) and tensor.name else tensor
        for index, tensor in enumerate(node.inputs)
    ]
    steps, *states = op.clone(node, *inputs, layout=None)
    states = [op.Transpose(state, perm=[1, 0, 2]) for state in states]
    return op.Transpose(steps, perm=[2, 0, 1, 3]), *states


patch = rewriting(
    explicit_upper_triangle,
    explicit_normalized_axes,
    explicit_steps,
    explicit_loop_condition,
    batch_first_as_transposes,
)
