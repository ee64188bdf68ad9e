"""Defines the NMS plugins: NVIDIA's EfficientNMS and BatchedNMS, and mmdeploy's TRTBatchedNMS.

All of them run greedy NMS on every (box, class) pair whose score passes a threshold. A pair's index
is `box * classes + class`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import nms_ops, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.known_plugins.definition import Definition, Unsupported
from trtbuild.graph.nms_ops import OUT, Candidates

EFFICIENT, MMDEPLOY = "EfficientNMS_TRT", "TRTBatchedNMS"
_BATCHED, _BATCHED_DYNAMIC = "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"
_EFFICIENT_CANDIDATES = 5000  # The plugin's own limit, on every GPU but the Jetson TX1 and TX2.


@dataclass(frozen=True)
class Settings:
    """The attributes of an NMS plugin node, under names that all the plugins share."""

    score: float
    iou: float
    """A box is suppressed if its IoU with a better box is greater than this."""
    limit: int
    """The number of detections that the outputs have room for."""
    background: int
    best_per_image: int | None = None
    """How many of an image's pairs enter NMS."""
    best_per_class: int | None = None
    """How many of each class's boxes enter NMS."""
    is_agnostic: bool = False
    has_logits: bool = False
    has_centres: bool = False
    """Whether a box is given as its centre and size, and not as two corners."""
    clips: bool = False
    extra_pixel: float = 0
    """What to add to a box's width and height for the IoU. Caffe counts both end pixels."""

    @classmethod
    def of(cls, node: gs.Node) -> Settings:
        def read(name: str, default: Any = None) -> Any:
            value = node.attrs.get(name, default)
            return np.ravel(value.values if isinstance(value, gs.Constant) else value)[0].item()

        if node.op == EFFICIENT:
            return cls(
                score=read("score_threshold"),
                iou=read("iou_threshold") * (1 - 1e-6),  # An equal IoU suppresses too.
                limit=read("max_output_boxes"),
                background=read("background_class", -1),
                best_per_image=_EFFICIENT_CANDIDATES,
                is_agnostic=bool(read("class_agnostic", 0)),
                has_logits=bool(read("score_activation", 0)),
                has_centres=bool(read("box_coding", 0)),
            )
        if node.op == MMDEPLOY:
            return cls(
                score=read("score_threshold"),
                iou=read("iou_threshold"),
                limit=read("keep_topk"),
                background=read("background_label_id", -1),
                best_per_class=max(read("topk"), 0) or None,
                clips=bool(read("clip_boxes", 1)),
            )
        in_pixels = not read("isNormalized", 1)
        if in_pixels and not read("caffeSemantics", 1):
            raise Unsupported(
                f"with `isNormalized` and `caffeSemantics` both 0, {node.op} adds a pixel to "
                "each box but not to their intersection, which no standard NMS does"
            )
        return cls(
            score=read("scoreThreshold"),
            iou=read("iouThreshold"),
            limit=read("keepTopK"),
            background=read("backgroundLabelId", -1),
            best_per_class=max(read("topK"), 0) or None,
            clips=bool(read("clipBoxes", 1)),
            extra_pixel=float(in_pixels),
        )


@dataclass(frozen=True)
class Pairs:
    """The (box, class) pairs of a batch of images, as float32 tensors."""

    boxes: gs.Tensor
    """The two corners of each box, as [images, boxes, classes or 1, 4]."""
    scores: gs.Tensor
    """The shape is [images, boxes, classes]. A pair that may not be detected has the score OUT."""

    def boxes_at(self, op: Formula, pairs: gs.Tensor) -> gs.Tensor:
        """Return the boxes of the pairs with these indices, as [images, pairs, 4]."""
        rows = op.Div(pairs, op.Div(op.size(self.scores, 2), op.size(self.boxes, 2)))
        spread = op.Expand(op.Unsqueeze(rows, [2]), [1, 1, 4])
        return op.GatherElements(op.Reshape(self.boxes, [0, -1, 4]), spread, axis=1)


Selection = Callable[[Formula, Pairs, Settings], tuple[gs.Tensor, gs.Tensor]]
"""Runs NMS. It returns the kept pairs' indices and a mask of the valid ones, as [images, limit]."""


def with_fixed_shapes(op: Formula, pairs: Pairs, settings: Settings) -> tuple[gs.Tensor, gs.Tensor]:
    """Add NMS nodes that every TensorRT release supports.

    Return the indices of the kept (box, class) pairs, and a mask that excludes the padding.
    """
    boxes, classes = op.size(pairs.scores, 1), op.size(pairs.scores, 2)
    if settings.best_per_image:
        count = op.Min(op.Mul(boxes, classes), settings.best_per_image)
        scores, indices = _best(op, op.Reshape(pairs.scores, [0, -1]), count)
    else:
        count = op.Min(boxes, settings.best_per_class) if settings.best_per_class else boxes
        scores, rows = _best(op, pairs.scores, count)
        indices = op.Add(op.Mul(rows, classes), op.arange(classes))
        scores, indices = (op.Reshape(each, [0, -1]) for each in (scores, indices))
    chosen = pairs.boxes_at(op, indices)
    corners = [op.Gather(chosen, np.int64(column), axis=2) for column in range(4)]
    labels = None if settings.is_agnostic else op.cast(op.Mod(indices, classes), np.float32)
    candidates = Candidates(corners, scores, labels)
    picks, is_filled = nms_ops.box_by_box(op, candidates, settings.iou, settings.limit)
    return op.GatherElements(indices, picks, axis=1), is_filled


def _best(op: Formula, scores: gs.Tensor, count: gs.Tensor) -> list[gs.Tensor]:
    return op.TopK(scores, count, outputs=2, axis=1)


def detections(node: gs.Node, op: Formula, select: Selection) -> Sequence[gs.Tensor]:
    """Add the nodes that compute an NMS plugin's outputs, with `select` for the NMS itself."""
    settings = Settings.of(node)
    given = Pairs(_corners(node, op, settings), _scores(node, op, settings))
    extents = Pairs(_extents(node, op, given.boxes, settings), given.scores)
    kept, is_filled = select(op, extents, settings)

    boxes, classes = given.boxes_at(op, kept), op.size(given.scores, 2)
    boxes = op.clamp(boxes, 0.0, 1.0) if settings.clips else boxes
    boxes = op.Where(op.Unsqueeze(is_filled, [2]), boxes, 0.0)
    scores = op.GatherElements(op.Reshape(given.scores, [0, -1]), kept, axis=1)
    scores = op.Where(is_filled, op.Sigmoid(scores) if settings.has_logits else scores, 0.0)
    dtype = walk.dtype_of(node.inputs[0]) or np.float32
    boxes, scores = op.cast(boxes, dtype), op.cast(scores, dtype)

    def padded(indices: gs.Tensor) -> gs.Tensor:
        return op.Where(is_filled, op.cast(indices, np.int32), 0 if node.op == EFFICIENT else -1)

    labels = op.Mod(kept, classes)
    if node.op == MMDEPLOY:
        table = op.Concat(boxes, op.Unsqueeze(scores, [2]), axis=2)
        offsets = op.Mul(op.Mod(labels, op.size(given.boxes, 2)), op.size(given.boxes, 1))
        return table, padded(labels), padded(op.Add(offsets, op.Div(kept, classes)))
    count = op.ReduceSum(op.cast(is_filled, np.int32), axes=[1], keepdims=int(node.op != _BATCHED))
    labels = padded(labels) if node.op == EFFICIENT else op.cast(padded(labels), dtype)
    return count, boxes, scores, labels


def _corners(node: gs.Node, op: Formula, settings: Settings) -> gs.Tensor:
    """Add nodes that convert the plugin's boxes to two corners, decoding them with any anchors."""

    def halves(tensor: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
        boxes = op.Reshape(op.cast(tensor, np.float32), [0, 0, -1, 4])
        return op.slice(boxes, 3, 0, 2), op.slice(boxes, 3, 2, 4)

    first, second = halves(node.inputs[0])
    if (anchors := walk.optional(node, 2)) is not None:
        start, end = halves(anchors)
        if settings.has_centres:
            first, second = op.Add(op.Mul(first, end), start), op.Mul(op.Exp(second), end)
        else:
            first, second = (
                op.Add(op.node(kind, first, second), op.node(kind, start, end))
                for kind in ("Min", "Max")
            )
    if settings.has_centres:
        half = op.Mul(second, 0.5)
        first, second = op.Sub(first, half), op.Add(first, half)
    return op.Concat(first, second, axis=3)


def _extents(node: gs.Node, op: Formula, corners: gs.Tensor, settings: Settings) -> gs.Tensor:
    """Add nodes that convert boxes to the (min, max) corners from which the plugin computes IoU.

    NVIDIA's plugins accept a box's corners in either order. mmdeploy's treats a flipped box as
    empty.
    """
    first, second = op.slice(corners, 3, 0, 2), op.slice(corners, 3, 2, 4)
    low, high = first if node.op == MMDEPLOY else op.Min(first, second), op.Max(first, second)
    high = op.Add(high, settings.extra_pixel) if settings.extra_pixel else high
    return op.Concat(low, high, axis=3)


def _scores(node: gs.Node, op: Formula, settings: Settings) -> gs.Tensor:
    scores, least = op.Reshape(op.cast(node.inputs[1], np.float32), [0, 0, -1]), settings.score
    if settings.has_logits:
        least = OUT if least <= 0 else math.inf if least >= 1 else math.log(least / (1 - least))
    passes = op.node("GreaterOrEqual" if node.op == EFFICIENT else "Greater", scores, float(least))
    if settings.background >= 0:
        is_background = op.Equal(op.arange(op.size(scores, 2)), settings.background)
        passes = op.And(passes, op.Not(is_background))
    return op.Where(passes, scores, OUT)


def _validate(node: gs.Node) -> None:
    settings = Settings.of(node)
    if settings.limit < 1 or not 0 < settings.iou <= 1:
        raise Unsupported(
            f"the {node.op} node must keep at least one box, and its IoU threshold must be above 0 "
            "and at most 1"
        )


_nms = partial(
    Definition, partial(detections, select=with_fixed_shapes), validate=_validate, needs_fp32=True
)
_BATCHED_NMS = _nms(
    inputs=[2],
    outputs=4,
    attributes=("scoreThreshold", "iouThreshold", "topK", "keepTopK"),
    feature="batched_nms_plugin",
)
DEFINITIONS = {
    EFFICIENT: _nms(
        inputs=[2, 3],
        outputs=4,
        attributes=("score_threshold", "iou_threshold", "max_output_boxes"),
        feature="efficient_nms_plugin",
    ),
    _BATCHED: _BATCHED_NMS,
    _BATCHED_DYNAMIC: _BATCHED_NMS,
    MMDEPLOY: _nms(
        inputs=[2], outputs=3, attributes=("score_threshold", "iou_threshold", "topk", "keep_topk")
    ),
}
