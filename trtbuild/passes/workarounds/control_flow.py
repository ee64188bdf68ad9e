"""Works around two bugs that TensorRT-RTX 1.6 and 1.7 have in If and Loop with dynamic shapes.

The If bug: after an If, TensorRT uses a flag to choose between a general kernel and one that is
specialized for the opt shape. Only the else branch sets that flag, so an output that is larger than
at the opt shape may be only partly written.

The Loop bug: a constant trip count shares memory with another constant, so the Loop stops after one
iteration.
"""

from __future__ import annotations

from functools import reduce

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.passes.patches import selects


@rule("If")
def if_as_where(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Replace an If that has dynamic shapes by computing both branches and a Where.

    This avoids a TensorRT-RTX bug that leaves an output partly unwritten. An If whose branches have
    different shapes does not trigger the bug, and is left alone.
    """
    inside = [t for body in walk.bodies(node) for n in walk.nodes(body) for t in n.inputs if t.name]
    if not context.sizes.are_dynamic() or all(
        walk.is_static(t.shape) for t in [*inside, *node.outputs]
    ):
        return None
    # The pass `selects` has left only those converted Ifs whose branches have one shape.
    if not selects.is_converted(node, context) and not _have_one_shape(node, context):
        return None
    condition, pairs = selects.both_branches(node, op, context)
    return [op.select(condition, *pair) for pair in pairs]


def _have_one_shape(node: gs.Node, context: Context) -> bool:
    for sweep in context.sizes.sweeps:
        pairs = sweep.walk_branches(node)
        shapes = [sweep.sizes(result) for pair in pairs for result in pair]
        if any(sizes is None or None in sizes for sizes in shapes):
            raise Decline(
                "the output shape of an If's branch cannot be derived from the profiles, as "
                "happens when it depends on data"
            )
        if not all(sweep.same_shape(*pair) for pair in pairs):
            return False
    return True


@rule("Loop")
def trip_count_computed_at_run_time(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Add a run-time zero to a Loop's constant trip count, so that TensorRT cannot fold it."""
    count = walk.optional(node, 0)
    if count is None or _is_hidden(count) or not context.sizes.looks_constant(count):
        return None
    sizes = [
        op.size(tensor, axis)
        for tensor in context.sizes.graph.inputs
        for axis, size in enumerate(tensor.shape)
        if not isinstance(size, int)
    ]
    if not sizes:
        raise Decline("no input has a dynamic axis from which to compute the trip count")
    total = op.reshape(reduce(op.Add, sizes))
    zero = op.Div(total, op.Add(total, 1))  # TensorRT would fold the simpler Min(total, 0).
    results = op.clone(node, op.Add(count, zero), *node.inputs[1:])
    results[0].inputs[0].name = node.name  # An error quotes what earlier passes said of this name.
    return results


def _is_hidden(count: gs.Tensor) -> bool:
    added = walk.producer(count, "Add")
    quotient = added and walk.producer(added.inputs[1], "Div")
    divisor = quotient and walk.producer(quotient.inputs[1], "Add")
    return bool(quotient and divisor and divisor.inputs[0] is quotient.inputs[0])


avoid = rewriting(if_as_where, trip_count_computed_at_run_time)
