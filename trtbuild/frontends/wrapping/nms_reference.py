"""Computes the reference for `postprocess.nms` in numpy, with greedy NMS on one image at a time."""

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
    """Runs NMS in numpy, and counts the images on which an approximation changes the result."""

    nms: Nms
    head: DetectionHead
    images: int = 0
    inexact: dict[str, int] = field(default_factory=lambda: {"candidates": 0, "rounds": 0})
    """For each recipe key that approximates NMS, the number of images whose result it changed."""

    def __call__(
        self, outputs: Arrays, size: Sequence[int], placements: Sequence[Placement]
    ) -> Arrays:
        """Return the detections for a batch.

        `size` is the model's input height and width. `placements` say where the original image lies
        in that input after resizing.
        """
        nms, head = self.nms, self.head
        corners, scores = _corners(_read(outputs, head.boxes), nms), _read(outputs, head.scores)
        corners = corners * np.tile(size[::-1], 2) if nms.normalized else corners
        scores = scores * _read(outputs, head.objectness) if head.objectness else scores
        columns = {
            BOXES: _to_frame_pixels(corners, placements, 2),
            SCORES: scores.max(2),
            CLASSES: scores.argmax(2).astype(np.int32),
        }
        if head.extras:
            extras = _read(outputs, head.extras)
            columns[EXTRAS] = _to_frame_pixels(
                extras, placements if head.keypoints else (), head.keypoints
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
        """Run NMS on one image, and return the indices of the kept boxes.

        The recipe's `candidates` and `rounds`, which make NMS approximate, apply as in the plan.
        """
        nms, order = self.nms, np.argsort(-scores, kind="stable")
        order = order[scores[order] > np.float32(nms.score)]

        def suppresses(better: Array, others: Array) -> Array:
            same_class = classes[better, None] == classes[others]
            return (overlaps(corners[better], corners[others]) > nms.iou) & (
                same_class | nms.agnostic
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
        after_rounds = order[stays][: nms.limit].tolist()
        self.inexact["rounds"] += after_rounds != capped
        return after_rounds


def _read(outputs: Arrays, columns: Columns) -> Array:
    """Return these columns as float32, with shape [batch, boxes, columns]."""
    values = np.moveaxis(np.atleast_3d(outputs[columns.output]), columns.axis, 2)
    return values[..., columns.start : columns.end].astype(np.float32)


def _corners(boxes: Array, nms: Nms) -> Array:
    if nms.resolved_box_format == "cxcywh":
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        return np.concatenate([centres - halves, centres + halves], 2)
    return boxes[..., [1, 0, 3, 2]] if nms.resolved_box_format == "yxyx" else boxes


def _to_frame_pixels(points: Array, placements: Sequence[Placement], stride: int | None) -> Array:
    """Map coordinates from the resized image back to the original one.

    The columns form groups of `stride`, and each group starts with an x and a y.
    """
    points = points.copy()
    for column, place in enumerate(reversed(placements)):
        moved = (points[..., column::stride] - place.offset) * (place.frame / place.resized)
        points[..., column::stride] = moved.clip(0, place.frame)
    return points
