"""Ifs and squeezes that depend on sizes alone, and come out one way throughout the profiles.

torch exports `x.squeeze(1)` on a dynamic size as an If whose branches differ in rank, and
TensorRT takes no such If.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.shapes import Trace
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule


@rule("If")
def branch_that_the_profiles_decide(node: gs.Node, op: Formula, context: Context) -> Replacement:
    condition = walk.scalar(node.inputs[0])
    if condition is None:
        condition = _decided(node.inputs[0], context)
    return None if condition is None else op.paste(walk.branch(node, condition))


@rule("Squeeze")
def squeeze_with_its_axes_named(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor = node.inputs[0]
    if walk.optional(node, 1) is not None or walk.is_static(tensor.shape):
        return None
    found = {trace.shape(tensor) for trace in context.extents.traces()}
    if not found or None in found:
        raise Decline("the sizes that it may squeeze depend on data")
    choices = {tuple(i for i, size in enumerate(shape or ()) if size == 1) for shape in found}
    if len(choices) > 1:
        raise Decline("a size that it squeezes is 1 in only a part of the profiles")
    axes = list(choices.pop())
    return op.Squeeze(tensor, axes) if axes else tensor


def _decided(condition: gs.Tensor, context: Context) -> bool | None:
    """Agreement at the edges is not enough: `size == 37` and `size % 37` change in between."""
    tests = [node for node in _size_arithmetic(condition) if node.op in ("Equal", "Mod")]
    outcomes = set()
    for trace in context.extents.traces():
        if (value := trace.value(condition)) is None:
            return None
        outcomes.add((bool(value.item()), *(_side(test, trace) for test in tests)))
        if len(outcomes) > 1:
            return None
    return bool(outcomes.pop()[0]) if outcomes else None


def _size_arithmetic(result: gs.Tensor) -> list[gs.Node]:
    found: dict[int, gs.Node] = {}
    pending = [result]
    while pending:
        node = walk.producer(pending.pop())
        if node is not None and node.op not in ("Shape", "Size") and id(node) not in found:
            found[id(node)] = node
            pending += walk.operands(node)
    return list(found.values())


def _side(test: gs.Node, trace: Trace) -> bytes | None:
    """A remainder, or on which side of equality two values lie."""
    left, right = (trace.value(tensor) for tensor in test.inputs)
    if left is None or right is None:  # in a branch that is not taken
        return None
    left, right = left.astype(float), right.astype(float)
    return (left % right if test.op == "Mod" else np.sign(left - right)).tobytes()


resolve = rewriting(branch_that_the_profiles_decide, squeeze_with_its_axes_named)
