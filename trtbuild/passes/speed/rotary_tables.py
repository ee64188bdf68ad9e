"""Precomputes the sines and cosines that rotary embeddings would compute on every call.

Otherwise TensorRT fuses that arithmetic with the causal mask, which uses the same positions, into
one slow kernel.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_MAX_POSITIONS = 1 << 20
_STEPS = "Add Cast Concat Cos Div Einsum MatMul Mul Reshape Sin Transpose Unsqueeze".split()


@rule("Sin", "Cos")
def angles_as_a_table(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if (found := _from_one_range(node)) is None:
        return None
    positions, steps = found
    (most,) = context.largest(positions)
    if most < 2:
        return None
    if most > _MAX_POSITIONS:
        raise Decline(
            f"the sin/cos table would have {most:,} positions, but the limit is {_MAX_POSITIONS:,}"
        )
    table, shorter = (_evaluated(op, positions, steps, count) for count in (most, most - 1))
    if table is None or shorter is None:
        raise Decline("the precomputed sin/cos table would be too large")
    axes = [axis for axis, size in enumerate(table.shape) if size != shorter.shape[axis]]
    if len(axes) != 1 or not np.array_equal(np.delete(table, -1, axes[0]), shorter):
        return None  # A shorter input's table is not a prefix of this one, so it cannot be sliced.
    return op.slice(op.constant(table), axes[0], 0, op.size(positions, 0))


def _from_one_range(last: gs.Node) -> tuple[gs.Tensor, list[gs.Node]] | None:
    """Check whether the node `last` is computed only from one `arange` and constants.

    If so, return the `arange` tensor and the chain of nodes from it to `last`. Otherwise return
    None.
    """
    steps: list[gs.Node] = []
    tensor = last.outputs[0]
    while node := walk.producer(tensor, *_STEPS):
        steps.insert(0, node)
        computed = {id(each): each for each in node.inputs if walk.constant(each) is None}
        if len(computed) != 1:
            return None
        (tensor,) = computed.values()
    counter = walk.producer(tensor, "Range")
    is_plain = counter and [walk.scalar(counter.inputs[index]) for index in (0, 2)] == [0, 1]
    return (tensor, steps) if is_plain else None


def _evaluated(op: Formula, positions: gs.Tensor, steps: list[gs.Node], count: int) -> Array | None:
    value: gs.Tensor = op.like(positions, np.arange(count))
    for node in steps:
        (value,) = op.clone(
            node, *(t if isinstance(t, gs.Constant) else value for t in node.inputs)
        )
    return walk.constant(value)


tabulate = rewriting(angles_as_a_table)
