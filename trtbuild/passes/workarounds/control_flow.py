"""Keeps If and Loop clear of two faults that TensorRT-RTX 1.6 and 1.7 have at dynamic sizes.

After an If, it picks between a general kernel and one for the opt shape by a flag that only the
else branch sets, so a larger result is written only in part. A Loop with a constant count shares
that count's memory with another constant, and stops after one trip.
"""

from __future__ import annotations

from functools import reduce

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule


@rule("If")
def both_branches_and_a_choice(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Branches that differ in shape are safe: the flag is then computed after them."""
    inside = [t for body in walk.bodies(node) for n in walk.nodes(body) for t in n.inputs if t.name]
    if not context.sizes.vary() or all(walk.is_static(t.shape) for t in [*inside, *node.outputs]):
        return None
    for sweep in context.sizes.sweeps:
        pairs = sweep.walk_branches(node)
        shapes = [sweep.sizes(result) for pair in pairs for result in pair]
        if any(sizes is None or None in sizes for sizes in shapes):
            raise Decline("a branch's shape depends on data, or it cannot take every size")
        if not all(sweep.same_shape(*pair) for pair in pairs):
            return None
    condition = op.reshape(node.inputs[0])
    chosen, others = (
        _pasted_safely(node, taken, condition, op, context) for taken in (True, False)
    )
    return [op.Where(condition, *pair) for pair in zip(chosen, others, strict=True)]


def _pasted_safely(
    node: gs.Node, taken: bool, condition: gs.Tensor, op: Formula, context: Context
) -> list[gs.Tensor]:
    """A branch also runs when it is not taken, and then gets harmless indices and divisors."""
    branch = walk.branch(node, taken)
    for scope in list(walk.graphs(branch)):
        for user in [each for each in scope.nodes if _may_fail(each, context)]:
            safe, operand = Formula(scope, f"{user.name}/safe"), user.inputs[1]
            harmless = safe.like(operand, user.op in ("Div", "Mod"))
            user.inputs[1] = safe.Where(condition, *[operand, harmless][:: 1 if taken else -1])
        scope.nodes = walk.in_order(scope)
    return op.paste(branch)


def _may_fail(node: gs.Node, context: Context) -> bool:
    if not node.op.startswith(("Gather", "Scatter", "Div", "Mod")) or walk.is_float(node.inputs[1]):
        return False
    sweep, (data, operand, *_) = context.sizes.sweeps[0], node.inputs
    if sweep.value(operand) is None and sweep.items(operand) is None:
        return True
    # Arithmetic on sizes must not come to depend on data.
    sizes = sweep.sizes(data) or [None]
    size = sizes[node.attrs.get("axis", 0) % len(sizes)]
    return node.op == "Gather" and not isinstance(size, int)


@rule("Loop")
def count_that_is_no_constant(node: gs.Node, op: Formula, context: Context) -> Replacement:
    count = walk.optional(node, 0)
    if count is None or _is_hidden(count) or not context.sizes.pins(count):
        return None
    sizes = [
        op.size(tensor, axis)
        for tensor in context.sizes.graph.inputs
        for axis, size in enumerate(tensor.shape)
        if not isinstance(size, int)
    ]
    if not sizes:
        raise Decline("only the values of a shape tensor vary")
    total = op.reshape(reduce(op.Add, sizes))
    zero = op.Div(total, op.Add(total, 1))  # the builder sees through Min(total, 0)
    return op.again(node, op.Add(count, zero), *node.inputs[1:])


def _is_hidden(count: gs.Tensor) -> bool:
    added = walk.producer(count, "Add")
    quotient = added and walk.producer(added.inputs[1], "Div")
    divisor = quotient and walk.producer(quotient.inputs[1], "Add")
    return bool(quotient and divisor and divisor.inputs[0] is quotient.inputs[0])


avoid = rewriting(both_branches_and_a_choice, count_that_is_no_constant)
