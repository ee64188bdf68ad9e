"""TopK with a K past TensorRT's limit."""

from __future__ import annotations

import math

import ml_dtypes
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_LARGEST_K = 3840
_MOST_ROUNDS = 64


@rule("TopK")
def sort_then_slice_as_a_smaller_topk(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """torch exports `sort` as a TopK of everything."""
    users = [user for tensor in node.outputs for user in tensor.outputs]
    if not users or any(tensor is result for tensor in node.outputs for result in op.graph.outputs):
        return None
    ends = [_end_of_head(user, node, context) for user in users]
    if None in ends or _largest_k(node, context) <= max(_LARGEST_K, end := max(filter(None, ends))):
        return None
    for tensor in node.outputs:
        tensor.shape = None
    return op.again(node, node.inputs[0], op.Min(node.inputs[1], end))


@rule("TopK")
def topk_in_rounds(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Take the best 3840, strike them out, and go on."""
    tensor, k = node.inputs
    rounds = math.ceil(_largest_k(node, context) / _LARGEST_K)
    if rounds <= 1:
        return None if node.attrs.get("sorted", 1) else op.again(node, sorted=1)
    if rounds > _MOST_ROUNDS:
        raise Decline(f"its K is over {_MOST_ROUNDS * _LARGEST_K:,}")
    axis, largest = node.attrs.get("axis", -1) % context.rank(tensor), node.attrs.get("largest", 1)
    # The worst value of all is kept for what is struck out.
    lowest, highest = walk.limits(tensor)
    struck = op.like(tensor, lowest if largest else highest)
    if walk.is_float(tensor):
        bound = float(ml_dtypes.finfo(struck.values.dtype).max)
        keys = op.Max(tensor, -bound) if largest else op.Min(tensor, bound)
    else:
        keys = op.Max(tensor, lowest + 1) if largest else op.Min(tensor, highest - 1)
    total = walk.scalar(k) or rounds * _LARGEST_K
    if walk.scalar(k) is None:
        missing = op.Max(op.Sub(total, op.size(tensor, axis)), 0)
        keys = op.pad(keys, {axis: (0, missing)}, struck.values)
    found = []
    for start in range(0, total, _LARGEST_K):
        count = min(_LARGEST_K, total - start)
        _, indices = op.TopK(keys, [count], outputs=2, axis=axis, largest=largest)
        keys = op.ScatterElements(keys, indices, op.Expand(struck, op.Shape(indices)), axis=axis)
        found.append(indices)
    order = op.slice(op.Concat(*found, axis=axis), axis, 0, k)
    return op.GatherElements(tensor, order, axis=axis), order


def _largest_k(node: gs.Node, context: Context) -> int:
    if (k := walk.scalar(node.inputs[1])) is not None:
        return k
    shape = context.sizes.largest(node.outputs[0]) or context.largest(node.inputs[0])
    return shape[node.attrs.get("axis", -1)]


def _end_of_head(user: gs.Node, topk: gs.Node, context: Context) -> int | None:
    """How much of the sorted axis a Slice reads, if it counts from the start."""
    if user.op != "Slice" or len(user.inputs) < 4:
        return None
    bounds = [walk.integers(tensor) for tensor in user.inputs[1:]]
    if None in bounds:
        return None
    rank = context.rank(topk.inputs[0])
    for start, end, axis, *step in zip(*bounds, strict=True):
        if axis % rank == topk.attrs.get("axis", -1) % rank and min([start + 1, end, *step]) > 0:
            return end
    return None


patch = rewriting(sort_then_slice_as_a_smaller_topk, topk_in_rounds)
