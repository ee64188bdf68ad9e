"""Keeps a reduction from fusing with arithmetic between a tensor and its own first slice.

At a fixed shape, TensorRT-RTX 1.6 and 1.7 compile such a kernel wrongly: where it should read
`x[..., :1]`, it reads `x`. They also unroll a softmax or a sum over a short axis into such slices,
so `logits.softmax(-1).max()` is wrong for a model with few classes.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.sizes.size_rules import ELEMENTWISE
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.repairs import copied

_LONGEST_UNROLLED = 5
_SUMS = tuple(f"Reduce{kind}" for kind in "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare".split())
_NORMS = ("LayerNormalization", "LogSoftmax", "Softmax")
_FUSED = ELEMENTWISE | {"Reshape", "Squeeze", "Transpose", "Unsqueeze"}


@rule(*_SUMS, *_NORMS)
def reduction_of_a_copy(node: gs.Node, op: Formula, context: Context) -> Replacement:
    data, *others = node.inputs
    if not walk.is_float(data) or not data.shape or _is_unrolled(node):
        return None
    fused = list(walk.upstream([data], lambda tensor: tensor.inputs[0].op not in _FUSED))
    if not any(_is_combined_with_its_source(each, fused) for each in fused):
        return None
    return op.clone(node, copied(op, data), *others)


def _is_combined_with_its_source(tensor: gs.Tensor, fused: list[gs.Tensor]) -> bool:
    """Return whether `tensor` holds a first slice of another of the `fused` tensors."""
    if (node := walk.producer(tensor, "Slice", *_SUMS, *_NORMS)) is None:
        return False
    if node.op in _NORMS:
        return _is_unrolled(node)
    is_first = node.op == "Slice" and not any(walk.integers(node.inputs[1]) or [1])
    return (is_first or _is_unrolled(node)) and any(each is node.inputs[0] for each in fused)


def _is_unrolled(node: gs.Node) -> bool:
    """Return whether a node reduces so few elements at a time that TensorRT uses slices for it."""
    if node.op == "Slice" or not (shape := node.inputs[0].shape):
        return False
    axes = [node.attrs.get("axis", -1)]
    if node.op == "LayerNormalization":
        axes = list(range(axes[0] % len(shape), len(shape)))
    elif node.op in _SUMS:
        given = node.attrs.get("axes") or walk.integers(walk.optional(node, 1))
        axes = given or list(range(len(shape)))
    sizes = [shape[axis] for axis in axes]
    return walk.is_static(sizes) and math.prod(sizes) <= _LONGEST_UNROLLED


avoid = rewriting(reduction_of_a_copy)
