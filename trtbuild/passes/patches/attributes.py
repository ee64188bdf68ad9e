"""Attributes that TensorRT's parser ignores, or gives another default than ONNX does."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import (
    Context,
    Replacement,
    rewriting,
    rule,
)


@rule("Trilu")
def upper_triangle_spelt_out(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return None if "upper" in node.attrs else op.again(node, upper=1)


@rule("GRU", "LSTM", "RNN")
def batch_first_as_transposes(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if not node.attrs.get("layout"):
        return None
    inputs = [
        op.Transpose(tensor, perm=[1, 0, 2]) if index in (0, 5, 6) and tensor.name else tensor
        for index, tensor in enumerate(node.inputs)
    ]
    steps, *states = op.again(node, *inputs, layout=None)
    return op.Transpose(steps, perm=[2, 0, 1, 3]), *(
        op.Transpose(s, perm=[1, 0, 2]) for s in states
    )


patch = rewriting(upper_triangle_spelt_out, batch_first_as_transposes)
