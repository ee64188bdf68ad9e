"""Resolves the If and Squeeze nodes whose outcome is the same at every shape in the profiles.

torch exports `x.squeeze(1)` on a dynamic size as an If whose branches differ in rank, which
TensorRT rejects.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule


@rule("If")
def branch_that_the_profiles_decide(node: gs.Node, op: Formula, context: Context) -> Replacement:
    condition = walk.constant(node.inputs[0])
    if condition is None:
        condition = context.sizes.constant(node.inputs[0])
    return None if condition is None else op.paste(walk.branch(node, condition.item()))


@rule("If")
def only_branch_that_can_run(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Inline one branch of an If when the other branch fails for the shapes of every profile."""
    sweeps = context.sizes.sweeps
    working = [b for b in walk.bodies(node) if not all(id(b) in s.failing for s in sweeps)]
    return op.paste(working[0]) if len(working) == 1 else None


@rule("Squeeze")
def squeeze_with_its_axes_named(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor = node.inputs[0]
    if walk.optional(node, 1) is not None or walk.is_static(tensor.shape):
        return None
    choices = set()
    for sweep in context.sizes.sweeps:
        if (sizes := sweep.sizes(tensor)) is None or None in sizes:
            raise Decline("the Squeeze's input shape cannot be derived from the profiles")
        choices.add(tuple(sweep.compute(np.equal, size, 1) for size in sizes))
    is_one = choices.pop()
    if choices or not all(isinstance(each, bool) for each in is_one):
        raise Decline(
            "the Squeeze's output rank varies, because an axis has size 1 "
            "in only a part of the profiles"
        )
    axes = [axis for axis, each in enumerate(is_one) if each]
    return op.Squeeze(tensor, axes) if axes else tensor


resolve = rewriting(
    branch_that_the_profiles_decide, only_branch_that_can_run, squeeze_with_its_axes_named
)
