"""Works around bugs that TensorRT-RTX 1.6 and 1.7 have in If. `loops.py` covers Loop.

With dynamic shapes, TensorRT uses a flag after an If to choose between a general kernel and one
that is specialized for the opt shape. Only the else branch sets that flag, so an output that is
larger than at the opt shape may be only partly written.

A plan in which a branch returns a constant boolean builds, but cannot be loaded.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.passes.patches import selects
from trtbuild.passes.workarounds import loops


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


@rule("If")
def boolean_results_as_integers(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Pass a boolean out of an If as an integer, if a branch gives a constant for it."""
    branches = walk.bodies(node)
    columns = enumerate(zip(*(each.outputs for each in branches), strict=True))
    places = [index for index, results in columns if any(map(_is_a_boolean_constant, results))]
    if not places:
        return None
    for side, body in enumerate(branches):
        inner = Formula(body, f"{node.name}/integers_{side}")
        for index in places:
            body.outputs[index] = inner.cast(body.outputs[index], np.int32)
    results = op.clone(node)
    results[0].inputs[0].name = node.name
    for index in places:
        results[index].dtype, results[index].shape = np.dtype(np.int32), node.outputs[index].shape
        results[index] = op.Greater(results[index], 0)
    return results


def _is_a_boolean_constant(tensor: gs.Tensor) -> bool:
    while copy := walk.producer(tensor, "Identity"):
        tensor = copy.inputs[0]
    return isinstance(tensor, gs.Constant) and walk.is_dtype(tensor, bool)


avoid = rewriting(
    if_as_where,
    boolean_results_as_integers,
    loops.counters_started_at_run_time,
    loops.carried_tensors_reversed,
)
