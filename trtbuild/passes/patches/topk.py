"""Rewrites a TopK whose K exceeds TensorRT's limit of 3840."""

from __future__ import annotations

import math

import ml_dtypes
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_LARGEST_K = 3840
_MAX_ROUNDS = 64


@rule("TopK")
def sort_then_slice_as_a_smaller_topk(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Reduce a TopK's K to `n` if only its first `n` results are used, as in `sort(x)[:n]`.

    torch exports `sort` as a TopK over the whole axis, which may exceed TensorRT's limit on K.
    """
    users = [user for tensor in node.outputs for user in tensor.outputs]
    if not users or any(tensor is result for tensor in node.outputs for result in op.graph.outputs):
        return None
    ends = [_leading_count(user, node, context) for user in users]
    if None in ends or _largest_k(node, context) <= max(_LARGEST_K, end := max(filter(None, ends))):
        return None
    for tensor in node.outputs:
        tensor.shape = None
    return op.clone(node, node.inputs[0], op.Min(node.inputs[1], end))


@rule("TopK")
def topk_in_rounds(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Compute a large TopK in rounds: take the best 3840, mask them out, and repeat."""
    tensor, k = node.inputs
    rounds = math.ceil(_largest_k(node, context) / _LARGEST_K)
    if rounds <= 1:
        return None if node.attrs.get("sorted", 1) else op.clone(node, sorted=1)
    if rounds > _MAX_ROUNDS:
        raise Decline(f"the TopK's K is over {_MAX_ROUNDS * _LARGEST_K:,}")
    axis, largest = node.attrs.get("axis", -1) % context.rank(tensor), node.attrs.get("largest", 1)
    # The dtype's worst value is reserved for marking the elements that were already taken.
    lowest, highest = walk.limits(tensor)
    taken = op.like(tensor, lowest if largest else highest)
    if walk.is_float(tensor):
        bound = float(ml_dtypes.finfo(taken.values.dtype).max)
        keys = op.Max(tensor, -bound) if largest else op.Min(tensor, bound)
    else:
        keys = op.Max(tensor, lowest + 1) if largest else op.Min(tensor, highest - 1)
    total = walk.scalar(k) or rounds * _LARGEST_K
    if walk.scalar(k) is None:
        missing = op.Max(op.Sub(total, op.size(tensor, axis)), 0)
        keys = op.pad(keys, {axis: (0, missing)}, taken.values)
    found = []
    for start in range(0, total, _LARGEST_K):
        count = min(_LARGEST_K, total - start)
        _, indices = op.TopK(keys, [count], outputs=2, axis=axis, largest=largest)
        keys = op.ScatterElements(keys, indices, op.Expand(taken, op.Shape(indices)), axis=axis)
        found.append(indices)
    order = op.slice(op.Concat(*found, axis=axis), axis, 0, k)
    return op.GatherElements(tensor, order, axis=axis), order


def _largest_k(node: gs.Node, context: Context) -> int:
    if (k := walk.scalar(node.inputs[1])) is not None:
        return k
    shape = context.sizes.largest(node.outputs[0]) or context.largest(node.inputs[0])
    return shape[node.attrs.get("axis", -1)]


def _leading_count(user: gs.Node, topk: gs.Node, context: Context) -> int | None:
    """Return `n` if `user` is a Slice within the first `n` results of `topk`, otherwise None."""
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
