"""Copies a convolution's result for two kinds of reader that TensorRT-RTX would feed wrongly.

Both faults show only at a fixed shape, which includes a plan's exact profile.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.barriers import copied
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.workarounds.kernels import CONVS, POINTWISE, POOLS, writers
from trtbuild.targets.table import HALF


@rule("Pad")
def copy_before_a_pad(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Protect a Pad between a convolution and a pool or another convolution.

    That is how TensorFlow's "SAME" padding is ported.
    """
    data, *others = node.inputs
    readers = [each.op for each in node.outputs[0].outputs if each.op != "Shape"]
    if node.attrs.get("mode", "constant") != "constant" or not {*POOLS, *CONVS} & {*readers}:
        return None
    fill = walk.optional(node, 2)
    if readers == ["Conv"] and (fill is None or walk.scalar(fill) == 0):
        return None  # TensorRT makes this Pad part of the convolution.
    if not any(each.op in CONVS for each in writers(data, (*POINTWISE, "Concat"))):
        return None
    return op.clone(node, copied(op, data), *others)


@rule("MatMul")
def copy_of_heads_that_share_an_operand(
    node: gs.Node, op: Formula, context: Context
) -> Replacement:
    """Protect a 16-bit 1x1 convolution whose heads are all multiplied by one matrix.

    That is multi-query attention over a feature map, as in MobileNetV5.
    """
    heads, shared = node.inputs
    if not walk.is_dtype(heads, *HALF) or len(heads.shape or ()) != 4 or shared.shape is None:
        return None
    is_shared = heads.shape[1] != 1 and (len(shared.shape) < 3 or shared.shape[-3] == 1)
    if not is_shared or not _is_split_into_heads(heads):
        return None
    return op.clone(node, copied(op, heads), shared)


def _is_split_into_heads(tensor: gs.Tensor) -> bool:
    """Return whether a tensor is the result of a 1x1 convolution, reshaped and then transposed."""
    turns = [each for each in writers(tensor, POINTWISE) if each.op == "Transpose"]
    views = [walk.producer(each.inputs[0], "Reshape") for each in turns]
    layers = [layer for view in views if view for layer in writers(view.inputs[0])]
    return any(n.op == "Conv" and set((n.inputs[1].shape or ())[2:]) == {1} for n in layers)


avoid = rewriting(copy_before_a_pad, copy_of_heads_that_share_an_operand)
