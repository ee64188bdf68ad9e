"""Unrolls a Loop whose carried tensor changes shape, which a TensorRT loop does not allow."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.passes.profile_sizes import ProfileSizes

_MAX_NODES = 20_000
_GROWS = "a tensor that the Loop carries changes its shape, so the Loop must be unrolled"


@rule("Loop")
def growing_loop_unrolled(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if not _changes_a_shape(node, context):
        return None
    body, carried = node.attrs["body"], list(node.inputs[2:])
    count, condition = walk.optional(node, 0), walk.optional(node, 1)
    limit = None if count is None else _fixed_value(count, op, context)
    goes_on = condition is None or _fixed_value(condition, op, context)
    most_trips = _MAX_NODES // max(sum(1 for _ in walk.nodes(body)), 1)
    scanned: list[list[gs.Tensor]] = []
    for trip in itertools.count():
        if trip == limit or not goes_on:
            break
        if max(trip + 1, limit or 0) > most_trips:
            raise Decline(f"{_GROWS}, but unrolling would take more than {_MAX_NODES:,} nodes")
        state = op.constant(trip, np.int64), op.constant(True), *carried
        next_condition, *results = op.paste(body, state)
        carried = results[: len(carried)]
        scanned.append(results[len(carried) :])
        if condition is not None and trip + 1 != limit:  # With no such input, ONNX ignores it.
            goes_on = _fixed_value(next_condition, op, context)
    if not scanned and len(node.outputs) > len(carried):
        raise Decline(
            f"{_GROWS}, but the Loop never runs, which leaves its scan outputs without a shape"
        )
    return [*carried, *(op.stack(column, 0) for column in zip(*scanned, strict=True))]


def _changes_a_shape(loop: gs.Node, context: Context) -> bool:
    """Return whether one trip of a Loop gives a carried tensor a different shape."""
    body = loop.attrs["body"]
    for before, after in zip(body.inputs[2:], body.outputs[1:], strict=False):
        concat = walk.producer(after, "Concat")
        if concat and len(concat.inputs) > 1 and any(each is before for each in concat.inputs):
            return True
        for trace in context.sizes.at_min_and_max():
            shapes = {trace.shape(before), trace.shape(after)}
            if len(shapes - {None}) == 2:
                return True
    return False


def _fixed_value(tensor: gs.Tensor, op: Formula, context: Context) -> int:
    """Return the value of a Loop's trip count or condition, if it is known at build time.

    Otherwise raise `Decline`, which leaves the Loop unchanged.
    """
    if (value := walk.constant(tensor)) is None:
        # `context.sizes` knows nothing of the trips that were unrolled so far.
        model = context.sizes.graph
        so_far = gs.Graph(
            [*model.nodes, *op.graph.nodes], model.inputs, [tensor], opset=model.opset
        )
        value = ProfileSizes(so_far, context.inputs, context.profiles).constant(tensor)
    if value is None:
        raise Decline(
            f"{_GROWS}, but the Loop's number of trips depends on data or on a dynamic size"
        )
    return max(int(value.item()), 0)


unroll = rewriting(growing_loop_unrolled)
