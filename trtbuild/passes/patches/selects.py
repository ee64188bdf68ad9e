"""Computes both branches of an If that was converted from Python, and selects between the results.

An If that the model states explicitly, or that comes from an ONNX file, is left unchanged.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import cost, walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.recipe.precision import Precision
from trtbuild.records.graph import Origin


@rule("If")
def branches_of_two_shapes_padded(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Replace an If whose branches differ in shape, which TensorRT cannot build."""
    if not is_converted(node, context) or not any(axes := _unequal_axes(node, context)):
        return None
    ranks = [context.rank(each) for each in node.outputs]
    condition, pairs = both_branches(node, op, context)
    results = []
    for (one, other), unequal, rank in zip(pairs, axes, ranks, strict=True):
        if not unequal:
            results.append(op.select(condition, one, other))
            continue
        for each in (one, other):
            if each.shape is None:
                each.shape = [None] * rank
        sizes = {axis: (op.size(one, axis), op.size(other, axis)) for axis in unequal}
        padded = (
            op.pad(each, {a: (0, op.Sub(op.Max(*both), both[side])) for a, both in sizes.items()})
            for side, each in enumerate((one, other))
        )
        results.append(op.select(condition, *padded))
        for axis, both in sizes.items():
            results[-1] = op.slice(results[-1], axis, 0, _chosen_size(node, op, *both))
    return results


@rule("If")
def branches_opened_to_lowering(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Inline an If's matmuls and convolutions in a low-precision build, as subgraphs stay fp32."""
    ops = (each.op for body in walk.bodies(node) for each in _outside_loops(body))
    if context.precision == Precision.FP32 or set(ops).isdisjoint(cost.MATMULS_AND_CONVS):
        return None
    if not is_converted(node, context):
        return None
    condition, pairs = both_branches(node, op, context)
    return [op.select(condition, *pair) for pair in pairs]


def _chosen_size(node: gs.Node, op: Formula, one: gs.Tensor, other: gs.Tensor) -> gs.Tensor:
    """Return the size that an If's condition selects.

    TensorRT-RTX cannot compute further shapes from a Where, so this uses arithmetic instead. A
    converted If's condition is `flag > 0`, where the integer `flag` is 0 or 1.
    """
    if (test := walk.producer(node.inputs[0], "Greater")) is None:
        return op.Where(op.reshape(node.inputs[0]), one, other)
    return op.Add(other, op.Mul(op.Sub(one, other), op.reshape(test.inputs[0], 1)))


def is_converted(node: gs.Node, context: Context) -> bool:
    """Return whether an If comes from the model's Python."""
    # An If that was inlined along with its outer If has that one's name as a prefix.
    return context.origins.get(node.name.partition("/")[0], Origin()).is_converted


def _outside_loops(body: gs.Graph) -> list[gs.Node]:
    branches = (each for node in body.nodes if node.op == "If" for each in walk.bodies(node))
    return [*body.nodes, *(node for each in branches for node in _outside_loops(each))]


def _unequal_axes(node: gs.Node, context: Context) -> list[list[int]]:
    """Return, for each output of an If, the axes on which the two branches may differ in size."""
    found: list[set[int]] = [set() for _ in node.outputs]
    for sweep in context.sizes.sweeps:
        if sweep.items(node.inputs[0]) is None:  # A condition on data implies equal shapes.
            return []
        for axes, pair in zip(found, sweep.walk_branches(node), strict=True):
            one, other = (sweep.sizes(each) or [None] * context.rank(each) for each in pair)
            sizes = enumerate(zip(one, other, strict=True))
            axes.update(axis for axis, (a, b) in sizes if a is None or a != b)
    return [sorted(axes) for axes in found]


def both_branches(
    node: gs.Node, op: Formula, context: Context
) -> tuple[gs.Tensor, list[tuple[gs.Tensor, gs.Tensor]]]:
    """Inline both branches of an If. Return its condition, and the branches' outputs in pairs."""
    condition = op.reshape(node.inputs[0])
    sides = (_pasted_safely(node, taken, condition, op, context) for taken in (True, False))
    return condition, list(zip(*sides, strict=True))


def _pasted_safely(
    node: gs.Node, taken: bool, condition: gs.Tensor, op: Formula, context: Context
) -> list[gs.Tensor]:
    """Inline the then (`taken=True`) or else branch of an If, and return its outputs.

    The inlined nodes now always run. So when `condition` selects the other branch, their indices
    are replaced by 0 and their integer divisors by 1, which cannot fail.
    """
    branch = walk.branch(node, taken)
    for scope in list(walk.graphs(branch)):
        for user in [each for each in scope.nodes if _may_fail(each, context)]:
            safe, operand = Formula(scope, f"{user.name}/safe"), user.inputs[1]
            harmless = safe.like(operand, 1 if user.op in ("Div", "Mod") else 0)
            choices = (operand, harmless) if taken else (harmless, operand)
            user.inputs[1] = safe.Where(condition, *choices)
        scope.nodes = walk.in_order(scope)
    return op.paste(branch)


def _may_fail(node: gs.Node, context: Context) -> bool:
    if not node.op.startswith(("Gather", "Scatter", "Div", "Mod")) or walk.is_float(node.inputs[1]):
        return False
    sweep, (data, operand, *_) = context.sizes.sweeps[0], node.inputs
    if sweep.value(operand) is None and sweep.items(operand) is None:
        return True
    # Shape arithmetic must not become data-dependent, so guard only a Gather on a dynamic axis.
    sizes = sweep.sizes(data) or [None]
    size = sizes[node.attrs.get("axis", 0) % len(sizes)]
    return node.op == "Gather" and not isinstance(size, int)


patch = rewriting(branches_of_two_shapes_padded, branches_opened_to_lowering)
