"""Computes the reference for an NMS plugin with onnxruntime's own NonMaxSuppression kernel.

The TensorRT plan implements NMS differently, so the check compares two independent implementations.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph.formula import Formula
from trtbuild.graph.known_plugins.nms import Pairs, Settings
from trtbuild.graph.nms_ops import OUT


def select(op: Formula, pairs: Pairs, settings: Settings) -> tuple[gs.Tensor, gs.Tensor]:
    """Add nodes that run NMS on (box, class) pairs.

    Return the indices of the kept pairs, and a mask that excludes the padding.
    """
    images, count, classes = (op.size(pairs.scores, axis) for axis in range(3))
    scores = _only_the_best(op, pairs.scores, settings.best_per_class)
    scores = _only_the_best(op, op.Reshape(scores, [0, -1]), settings.best_per_image)
    boxes = op.Expand(pairs.boxes, op.shape(images, count, classes, 4))
    indices = op.Expand(op.arange(op.Mul(count, classes)), op.Shape(scores))

    def as_lists(tensor: gs.Tensor, width: int) -> gs.Tensor:
        """Group the pairs that may suppress each other, as [lists, pairs, width]."""
        if settings.is_agnostic:
            return op.reshape(tensor, images, -1, width)
        by_class = op.Transpose(
            op.reshape(tensor, images, count, classes, width), perm=[0, 2, 1, 3]
        )
        return op.reshape(by_class, -1, count, width)

    listed_scores, listed_indices = (
        op.Transpose(as_lists(each, 1), perm=[0, 2, 1]) for each in (scores, indices)
    )
    thresholds = (np.array([each], np.float32) for each in (settings.iou, OUT))
    found = op.NonMaxSuppression(as_lists(boxes, 4), listed_scores, [settings.limit], *thresholds)
    lists = op.Gather(found, np.int64(0), axis=1)
    image = lists if settings.is_agnostic else op.Div(lists, classes)
    places = op.stack([image, op.GatherND(listed_indices, found)], 1)
    room = op.shape(images, op.Max(op.Mul(count, classes), settings.limit))
    kept = op.ScatterND(op.Expand(np.float32(OUT), room), places, op.GatherND(listed_scores, found))
    best, picks = op.TopK(kept, [settings.limit], outputs=2, axis=1)
    is_filled = op.Greater(best, OUT)
    return op.Where(is_filled, picks, 0), is_filled


def _only_the_best(op: Formula, scores: gs.Tensor, count: int | None) -> gs.Tensor:
    """Add nodes that keep the `count` highest scores along axis 1, and mask out the rest."""
    if count is None:
        return scores
    best, places = op.TopK(scores, op.Min(op.size(scores, 1), count), outputs=2, axis=1)
    return op.ScatterElements(op.Expand(np.float32(OUT), op.Shape(scores)), places, best, axis=1)
