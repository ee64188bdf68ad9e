"""Turns `x[arange(m)[:, None], arange(n)[None, :]]` into the slice `x[:m, :n]`.

The transformers library indexes its attention mask this way. The expression is exported as a
GatherND, which TensorRT recomputes for every element that the result is broadcast to.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule


@rule("GatherND")
def block_as_a_slice(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Replace a GatherND by a Slice if each of its indices is an `arange` on a separate axis."""
    data, indices = node.inputs
    stack, rank = walk.producer(indices, "Concat"), len(indices.shape or ()) - 1
    if not stack or stack.attrs["axis"] not in (-1, rank) or node.attrs.get("batch_dims"):
        return None
    counters = [found for each in stack.inputs if (found := _counter(each))]
    axes = [axis for axis, _ in counters]
    if not len(counters) == len(stack.inputs) == len(data.shape or ()) or axes != sorted(set(axes)):
        return None
    ends = op.shape(*(op.Unsqueeze(op.cast(count, "int64"), [0]) for _, count in counters))
    block = op.Slice(data, [0] * len(axes), ends, list(range(len(axes))), [1] * len(axes))
    others = [axis for axis in range(rank) if axis not in axes]
    if any(indices.shape[axis] != 1 for axis in others) or rank in axes:
        return None
    return op.Unsqueeze(block, others) if others else block


def _counter(tensor: gs.Tensor) -> tuple[int, gs.Tensor] | None:
    """Return the (axis, stop) of a tensor that is a broadcast `arange(stop)`, or None."""
    node = walk.producer(tensor, "Range", "Unsqueeze", "Expand")
    if node is None or tensor.shape is None:
        return None
    if node.op == "Range":
        start, stop, step = node.inputs
        return (0, stop) if (walk.scalar(start), walk.scalar(step)) == (0, 1) else None
    if (inner := _counter(source := node.inputs[0])) is None:
        return None
    (axis, stop), rank = inner, len(tensor.shape)
    if node.op == "Expand":
        moved = axis + rank - len(source.shape)
        is_kept = tensor.shape[moved] == source.shape[axis] is not None
        return (moved, stop) if is_kept else None
    if (added := walk.integers(node.inputs[1])) is None:
        return None
    return [each for each in range(rank) if not {each, each - rank} & set(added)][axis], stop


simplify = rewriting(block_as_a_slice)
