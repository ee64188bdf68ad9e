"""Appends `postprocess.nms` to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data.sizing import Placement
from trtbuild.frontends.wrapping.detection_head import Columns, DetectionHead
from trtbuild.graph import nms_ops
from trtbuild.graph.formula import Formula
from trtbuild.graph.nms_ops import OUT, Candidates
from trtbuild.passes.framework import MAX_ELEMENTS
from trtbuild.passes.profile_sizes import ProfileSizes
from trtbuild.recipe.schema.processing import BOXES, CLASSES, COUNT, EXTRAS, SCORES, Nms

_SMALL_BATCH = 4
# Up to these values of `limit`, one step for each box takes less time than a Loop over blocks.
_FEW_STEPS, _FEW_STEPS_AT_A_SMALL_BATCH = 32, 128


def append(
    op: Formula,
    nms: Nms,
    head: DetectionHead,
    size: Sequence[gs.Tensor],
    placements: Sequence[Placement],
    sizes: ProfileSizes,
) -> None:
    """Add the NMS nodes, and replace the raw box and score outputs with the final detections.

    `size` is the model's input height and width. `placements` say where the original image lies in
    that input after resizing.
    """
    outputs = {tensor.name: tensor for tensor in op.graph.outputs}
    suits = _suits_blocks(outputs[head.boxes.output], 3 - head.boxes.axis, nms, sizes)
    exact = nms_ops.in_blocks if suits else nms_ops.box_by_box
    boxes = _candidates(op, nms, head, outputs, size)
    picks, is_filled = _suppressed(op, nms, boxes, exact)

    def picked(values: gs.Tensor) -> gs.Tensor:
        return op.GatherElements(values, picks, axis=1)

    corners = op.stack([picked(each) for each in boxes.corners], 2)
    columns = {
        BOXES: _to_frame_pixels(op, corners, placements, 2, 4),
        SCORES: picked(boxes.scores),
        CLASSES: op.cast(picked(boxes.labels), np.int32),
    }
    if extras := head.extras:
        count, rows = extras.end - extras.start, _read(op, outputs, extras)
        spread = op.Expand(op.Unsqueeze(picks, [2]), [1, 1, count])
        rows = op.GatherElements(op.moveaxis(rows, extras.axis, 2), spread, axis=1)
        columns[EXTRAS] = _to_frame_pixels(op, rows, placements, head.keypoints, count)
    results = {COUNT: op.ReduceSum(op.cast(is_filled, np.int32), axes=[1])}
    for name, values in columns.items():
        is_kept = op.Unsqueeze(is_filled, [2]) if name in (BOXES, EXTRAS) else is_filled
        results[name] = op.Where(is_kept, values, 0)
    batch = (outputs[head.boxes.output].shape or [None])[0]
    named = [
        gs.Variable(name, each.dtype, [batch, *each.shape[1:]]) for name, each in results.items()
    ]
    op.graph.outputs = [*named, *(t for name, t in outputs.items() if name not in head.outputs)]
    for output, result in zip(named, results.values(), strict=True):
        op.replace(output, result)


def _candidates(
    op: Formula,
    nms: Nms,
    head: DetectionHead,
    outputs: Mapping[str, gs.Tensor],
    size: Sequence[gs.Tensor],
) -> Candidates:
    boxes, axis = _read(op, outputs, head.boxes), head.boxes.axis
    order = (1, 0, 3, 2) if nms.resolved_box_format == "yxyx" else range(4)
    corners = [op.Gather(boxes, np.int64(column), axis=axis) for column in order]
    if nms.resolved_box_format == "cxcywh":
        pairs = [(corners[i], op.Mul(corners[i + 2], 0.5)) for i in (0, 1)]
        corners = [op.node(kind, *pair) for kind in ("Sub", "Add") for pair in pairs]
    if nms.normalized:
        sides = [op.cast(each, np.float32) for each in reversed(size)] * 2
        corners = [op.Mul(*pair) for pair in zip(corners, sides, strict=True)]
    scores, axis = _read(op, outputs, head.scores), head.scores.axis
    scores = op.Mul(scores, _read(op, outputs, head.objectness)) if head.objectness else scores
    best = op.ReduceMax(scores, axes=[axis], keepdims=0)
    labels = op.cast(op.ArgMax(scores, axis=axis, keepdims=0), np.float32)
    return Candidates(corners, op.Where(op.Greater(best, nms.score), best, OUT), labels)


def _suits_blocks(boxes: gs.Tensor, axis: int, nms: Nms, sizes: ProfileSizes) -> bool:
    """Return whether to run NMS on blocks of boxes in a Loop, which is faster than box by box.

    Each block is compared with all boxes of the batch, which needs memory. The number of boxes must
    be fixed, since TensorRT-RTX has bugs in Loops whose sizes are dynamic. A plan with a Loop also
    cannot run as a CUDA graph, which matters most when the batch is small.
    """
    if (largest := sizes.largest(boxes)) is None:
        return False
    batch = max(((trace.shape(boxes) or largest)[0] for trace in sizes.at_opt()), default=1)
    if nms.limit <= (_FEW_STEPS_AT_A_SMALL_BATCH if batch <= _SMALL_BATCH else _FEW_STEPS):
        return False
    counts = {nms.cap or (trace.shape(boxes) or largest)[axis] for trace in sizes.at_min_and_max()}
    return len(counts) == 1 and largest[0] * max(counts) * nms_ops.BLOCK <= MAX_ELEMENTS


def _suppressed(
    op: Formula, nms: Nms, boxes: Candidates, exact: nms_ops.ExactForm
) -> tuple[gs.Tensor, gs.Tensor]:
    """Add NMS nodes, and return the kept boxes' indices and a mask that excludes the padding."""
    boxes = Candidates(boxes.corners, boxes.scores) if nms.agnostic else boxes
    if not nms.cap:
        return exact(op, boxes, nms.iou, nms.limit)
    best, order = boxes.best(op, nms.cap)
    picks, is_filled = (
        nms_ops.in_rounds(op, best, nms.iou, nms.limit, nms.rounds)
        if nms.rounds
        else exact(op, best, nms.iou, nms.limit)
    )
    return op.GatherElements(order, picks, axis=1), is_filled


def _read(op: Formula, outputs: Mapping[str, gs.Tensor], columns: Columns) -> gs.Tensor:
    values = outputs[columns.output]
    values = op.Unsqueeze(values, [2]) if len(values.shape) == 2 else values
    return op.cast(op.slice(values, columns.axis, columns.start, columns.end), np.float32)


def _to_frame_pixels(
    op: Formula, points: gs.Tensor, placements: Sequence[Placement], stride: int | None, count: int
) -> gs.Tensor:
    """Add nodes that map coordinates from the resized image back to the original one.

    The `count` columns form groups of `stride`, and each group starts with an x and a y.
    """
    if not placements or not stride:
        return points
    roles = np.arange(count) % stride

    def by_column(y: gs.Tensor, x: gs.Tensor) -> gs.Tensor:
        return op.Gather(op.cast(op.shape(x, y), np.float32), roles.clip(0, 1))

    frame, resized, offset = (by_column(*pair) for pair in zip(*placements, strict=True))
    moved = op.clamp(op.Mul(op.Sub(points, offset), op.Div(frame, resized)), 0.0, frame)
    return op.Where(roles < 2, moved, points) if stride > 2 else moved
