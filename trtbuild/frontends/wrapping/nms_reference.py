"""The reference for `postprocess.nms`: the textbook algorithm, an image at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trtbuild.accuracy.detection.box_matching import overlaps
from trtbuild.data import Array, Arrays
from trtbuild.data.sizing import Placement
from trtbuild.frontends.wrapping.detection_head import Columns, DetectionHead
from trtbuild.recipe.schema.processing import BOXES, CLASSES, COUNT, EXTRAS, SCORES, Nms


@dataclass
class ReferenceNms:
    nms: Nms
    head: DetectionHead
    images: int = 0
    inexact: dict[str, int] = field(default_factory=lambda: {"candidates": 0, "rounds": 0})
    """By key of the recipe, the images on which that shortcut changed the result."""

    def __call__(self, outputs: Arrays, size: Sequence[int], places: Sequence[Placement]) -> Arrays:
        """`size` is the model's height and width, and `places` say where the frame lies in that."""
        nms, head = self.nms, self.head
        corners, scores = _corners(_read(outputs, head.boxes), nms), _read(outputs, head.scores)
        corners = corners * np.tile(size[::-1], 2) if nms.normalized else corners
        scores = scores * _read(outputs, head.objectness) if head.objectness else scores
        columns = {
            BOXES: _in_the_frame(corners, places, 2),
            SCORES: scores.max(2),
            CLASSES: scores.argmax(2).astype(np.int32),
        }
        if head.extras:
            extras = _read(outputs, head.extras)
            columns[EXTRAS] = _in_the_frame(
                extras, places if head.keypoints else (), head.keypoints
            )
        result = {COUNT: np.zeros((len(corners), 1), np.int32)}
        result |= {
            n: np.zeros((len(v), nms.limit, *v.shape[2:]), v.dtype) for n, v in columns.items()
        }
        for row, image in enumerate(zip(corners, columns[SCORES], columns[CLASSES], strict=True)):
            kept = self._kept(*image)
            result[COUNT][row] = len(kept)
            for name, values in columns.items():
                result[name][row, : len(kept)] = values[row, kept]
        return result

    def warnings(self) -> list[str]:
        limits = {"candidates": self.nms.cap, "rounds": self.nms.rounds}
        return [
            f"`{key}: {limits[key]}` is too few for {count} of {self.images} images, whose "
            "detections differ from those of exact NMS; raise it"
            for key, count in self.inexact.items()
            if count
        ]

    def _kept(self, corners: Array, scores: Array, classes: Array) -> list[int]:
        nms, order = self.nms, np.argsort(-scores, kind="stable")
        order = order[scores[order] > np.float32(nms.score)]

        def suppresses(better: Array, others: Array) -> Array:
            is_alike = classes[better, None] == classes[others]
            return (overlaps(corners[better], corners[others]) > nms.iou) & (
                is_alike | nms.agnostic
            )

        kept: list[int] = []
        left = order
        while len(left) and len(kept) < nms.limit:
            kept.append(int(left[0]))
            left = left[1:][~suppresses(left[:1], left[1:])[0]]
        order, self.images = order[: nms.cap], self.images + 1
        capped = np.array(kept, int)[np.isin(kept, order)].tolist()
        self.inexact["candidates"] += capped != kept
        if not nms.rounds:
            return capped
        pairs, stays = np.triu(suppresses(order, order), 1), np.ones(len(order), bool)
        for _ in range(nms.rounds):
            stays = pairs[stays].sum(0) == 0
        rounded = order[stays][: nms.limit].tolist()
        self.inexact["rounds"] += rounded != capped
        return rounded


def _read(outputs: Arrays, columns: Columns) -> Array:
    """As [batch, boxes, columns]."""
    values = np.moveaxis(np.atleast_3d(outputs[columns.output]), columns.axis, 2)
    return values[..., columns.start : columns.end].astype(np.float32)


def _corners(boxes: Array, nms: Nms) -> Array:
    if nms.boxes_are == "cxcywh":
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        return np.concatenate([centres - halves, centres + halves], 2)
    return boxes[..., [1, 0, 3, 2]] if nms.boxes_are == "yxyx" else boxes


def _in_the_frame(points: Array, places: Sequence[Placement], stride: int | None) -> Array:
    """Every `stride` columns start with an x and a y."""
    points = points.copy()
    for column, place in enumerate(reversed(places)):
        moved = (points[..., column::stride] - place.offset) * (place.frame / place.resized)
        points[..., column::stride] = moved.clip(0, place.frame)
    return points
