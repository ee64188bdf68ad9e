"""Works around two bugs that TensorRT-RTX 1.6 and 1.7 have in Loop.

With dynamic shapes, a constant that starts a counter shares memory with another constant. So a Loop
with a constant trip count stops after one iteration, and a carried counter never grows.

A kernel may overwrite a carried tensor with its next value, and read it again after a reduction.
It then gets the next value in place of the current one.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import END, Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rule

_SHRINKING = ("Reduce", "ArgM", "Global")
_REDUCING = (*_SHRINKING, "LogSoftmax", "Softmax")
_FIRST_CARRIED = 2  # The trip count and the condition come first, in a Loop and in its body.


@rule("Loop")
def counters_started_at_run_time(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Add a run-time zero to a constant trip count or initial value, so that it is not folded."""
    count, _, *initial = inputs = [*node.inputs]
    constants = [each for each in initial if walk.scalar(each) is not None]
    if count.name and not _is_hidden(count) and context.sizes.looks_constant(count):
        constants.append(count)
    if not constants or not context.sizes.are_dynamic():
        return None
    zero = _run_time_zero(op, context)
    for index, each in enumerate(inputs):
        if index != 1 and any(each is constant for constant in constants):
            combine = op.Or if walk.is_dtype(each, bool) else op.Add
            inputs[index] = combine(each, op.cast(zero, walk.dtype_of(each)))
    return _renewed(node, op, inputs)


@rule("Loop")
def carried_tensors_reversed(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Store a carried tensor in reverse order, so that no kernel can update it in place."""
    body, inputs = node.attrs["body"], [*node.inputs]
    carried = zip(body.inputs[_FIRST_CARRIED:], body.outputs[1:], strict=False)
    risky = [i for i, pair in enumerate(carried) if _is_read_after_its_update(body, *pair)]
    if not risky:
        return None
    inner = Formula(body, f"{node.name}/reversed")
    ranks = {i: len(body.inputs[_FIRST_CARRIED + i].shape) for i in risky}
    for index, rank in ranks.items():
        current = body.inputs[_FIRST_CARRIED + index]
        stored = gs.Variable(f"{current.name}/reversed", current.dtype, current.shape)
        body.inputs[_FIRST_CARRIED + index] = stored
        inner.replace(current, _reversed(inner, stored, rank))
        body.outputs[1 + index] = _reversed(inner, body.outputs[1 + index], rank)
        inputs[_FIRST_CARRIED + index] = _reversed(op, inputs[_FIRST_CARRIED + index], rank)
    body.nodes = walk.in_order(body)
    results = _renewed(node, op, inputs)
    return [_reversed(op, each, ranks[i]) if i in ranks else each for i, each in enumerate(results)]


def _is_read_after_its_update(body: gs.Graph, current: gs.Tensor, following: gs.Tensor) -> bool:
    """Return whether a kernel may read the carried tensor `current` after overwriting it.

    That can happen if a node combines `current` with the result of a reduction, and the tensor's
    next value, `following`, does not depend on that reduction.
    """
    if current is following or _is_one_value(current):
        return False
    if all(each.op == "Slice" for each in current.outputs):  # It is reversed already.
        return False
    before = set(map(id, walk.upstream([following])))
    later = [n.outputs[0] for n in body.nodes if _reduces(n) and id(n.outputs[0]) not in before]
    both = walk.downstream(body, later) & _elementwise_from(body, current)
    return id(current) in before and bool(both)


def _elementwise_from(body: gs.Graph, start: gs.Tensor) -> set[int]:
    """Return the ids of the tensors that `start` reaches without being reduced on the way."""
    reached = {id(start)}
    for node in body.nodes:
        shrinks = node.op.startswith((*_SHRINKING, "Shape"))
        if not shrinks and not reached.isdisjoint(map(id, walk.operands(node))):
            reached.update(map(id, node.outputs))
    return reached


def _reduces(node: gs.Node) -> bool:
    return bool(node.op.startswith(_REDUCING) or node.op.endswith("Normalization"))


def _is_one_value(tensor: gs.Tensor) -> bool:
    return all(size == 1 for size in tensor.shape or ())


def _reversed(op: Formula, tensor: gs.Tensor, rank: int) -> gs.Tensor:
    backwards = np.full(rank, -1)
    result = op.Slice(tensor, backwards, END * backwards, np.arange(rank), backwards)
    if isinstance(result, gs.Variable):
        result.shape = tensor.shape
    return result


def _renewed(node: gs.Node, op: Formula, inputs: list[gs.Tensor]) -> list[gs.Tensor]:
    """Add a copy of a Loop with other inputs, keeping its name and its outputs' shapes."""
    results = op.clone(node, *inputs)
    results[0].inputs[0].name = node.name  # Errors look up declined rewrites by this name.
    for old, new in zip(node.outputs, results, strict=True):
        new.dtype, new.shape = old.dtype, old.shape
    return results


def _run_time_zero(op: Formula, context: Context) -> gs.Tensor:
    sizes = [
        op.size(tensor, axis)
        for tensor in context.sizes.graph.inputs
        for axis, size in enumerate(tensor.shape)
        if not isinstance(size, int)
    ]
    if not sizes:
        raise Decline("no input has a dynamic axis from which to compute the trip count")
    total = op.reshape(reduce(op.Add, sizes))
    return op.Div(total, op.Add(total, 1))  # TensorRT would fold the simpler Min(total, 0).


def _is_hidden(count: gs.Tensor) -> bool:
    """Return whether `_run_time_zero` has already been added to a trip count."""
    added = walk.producer(count, "Add")
    quotient = added and walk.producer(added.inputs[1], "Div")
    divisor = quotient and walk.producer(quotient.inputs[1], "Add")
    return bool(quotient and divisor and divisor.inputs[0] is quotient.inputs[0])
