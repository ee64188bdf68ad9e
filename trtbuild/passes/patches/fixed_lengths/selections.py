"""Rewrites the ops that select a data-dependent number of items: NonZero, TopK and NMS."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import nms_ops, walk
from trtbuild.graph.nms_ops import OUT, Candidates
from trtbuild.passes.framework import Decline, require_affordable
from trtbuild.passes.patches.fixed_lengths.padded import (
    Padded,
    PaddedCall,
    PaddedRule,
    Value,
    compacted,
)
from trtbuild.passes.patches.fixed_lengths.row_ops import along_another_axis


def _nonzero(call: PaddedCall) -> Value | None:
    op, mask = call.op, call.operands[0]
    chosen = op.cast(call.tensor(0), bool)
    if isinstance(mask, Padded):
        chosen = mask.with_tensor(chosen).masked(op, False)
    order = _true_indices(call, chosen, math.prod(call.max_shape(0)))
    coordinates, rest = [], order.tensor
    for size in op.sizes(chosen)[:0:-1]:
        coordinates.append(op.Mod(rest, size))
        rest = op.Div(rest, size)
    return order.with_tensor(op.stack([rest, *coordinates[::-1]], 0), 1)


def _true_indices(call: PaddedCall, chosen: gs.Tensor, capacity: int) -> Padded:
    op = call.op
    require_affordable(capacity)
    flat = op.resized(op.reshape(op.cast(chosen, np.int32), -1), 0, capacity)
    return compacted(op, op.Greater(op.reshape(flat, capacity), 0))


def _topk(call: PaddedCall) -> list[Value] | None:
    op, data, attrs = call.op, call.operands[0], call.node.attrs
    axis, scores = attrs.get("axis", -1) % len(call.tensor(0).shape), call.tensor(0)
    if isinstance(data, Padded) and data.axis != axis:
        return along_another_axis(call) if isinstance(call.tensor(1), gs.Constant) else None
    if isinstance(data, Padded):
        lowest, highest = walk.limits(scores)
        scores = data.masked(op, lowest if attrs.get("largest", 1) else highest)
    results = call.clone(at0=scores, at1=np.array(call.max_values(1), np.int64))
    return [Padded(each, axis, call.tensor(1)) for each in results]


def _nms(call: PaddedCall) -> Value | None:
    op, given = call.op, call.operands[1]
    most, iou, least = (walk.scalar(call.tensor(index)) for index in (2, 3, 4))
    if any(isinstance(call.tensor(index), gs.Variable) for index in (2, 3, 4)):
        raise Decline(
            "the NMS thresholds are not constants; if they are model inputs, "
            "give those inputs a `value` in the recipe"
        )
    if not most or getattr(given, "axis", 2) != 2:
        return None
    images, classes, count = call.max_shape(1)
    steps = min(most, count, _rows_read(call.node.outputs[0], op.graph) or count)
    require_affordable(images * classes * count)
    scores = op.cast(
        given.masked(op, OUT) if isinstance(given, Padded) else call.tensor(1), np.float32
    )
    scores = scores if least is None else op.Where(op.Greater(scores, least), scores, OUT)
    lists, boxes = op.product(op.sizes(scores)[:2]), op.size(scores, 2)
    corners = [
        op.reshape(op.Expand(each, [1, classes, 1]), lists, boxes) for each in _corners(call)
    ]
    picks, is_filled = nms_ops.box_by_box(
        op, Candidates(corners, op.reshape(scores, lists, boxes)), iou or 0, steps
    )
    order = _true_indices(call, is_filled, images * classes * steps)
    index = op.Div(order.tensor, steps)
    box = op.Gather(op.resized(op.reshape(picks, -1), 0, order.capacity), order.tensor)
    return order.with_tensor(op.stack([op.Div(index, classes), op.Mod(index, classes), box], 1))


def _corners(call: PaddedCall) -> list[gs.Tensor]:
    """Return the corners of a NonMaxSuppression's boxes: two minima, then two maxima.

    Each has the shape [images, 1, boxes]. ONNX allows a box to list its corners in either order.
    """
    op = call.op
    boxes = op.Transpose(op.cast(call.tensor(0), np.float32), perm=[0, 2, 1])
    columns = [op.slice(boxes, 1, index, index + 1) for index in range(4)]
    if call.node.attrs.get("center_point_box"):
        pairs, kinds = [(columns[i], op.Mul(columns[i + 2], 0.5)) for i in (0, 1)], ("Sub", "Add")
    else:
        pairs, kinds = [(columns[i], columns[i + 2]) for i in (0, 1)], ("Min", "Max")
    return [op.node(kind, *pair) for kind in kinds for pair in pairs]


def _rows_read(tensor: gs.Tensor, graph: gs.Graph) -> int | None:
    """Return how many leading rows of a tensor the graph reads, or None if it may read them all."""
    if any(tensor is each for each in graph.outputs):
        return None
    found = []
    for user in tensor.outputs:
        constants = [walk.integers(each) for each in user.inputs[1:]]
        if user.op == "Slice" and constants[::2] == [[0], [0]] and constants[3:] in ([], [[1]]):
            found.append(max((constants[1] or [0])[0], 0))
            continue
        picks_columns = user.op == "Gather" and user.attrs.get("axis") == 1
        is_squeeze = (user.op, constants) == ("Squeeze", [[1]])
        if user.op in ("Cast", "Identity") or picks_columns or is_squeeze:
            found.append(_rows_read(user.outputs[0], graph) or 0)
        elif user.outputs:
            return None
    return max(found) if found and all(found) else None


RULES: dict[str, PaddedRule] = {"NonZero": _nonzero, "TopK": _topk, "NonMaxSuppression": _nms}
