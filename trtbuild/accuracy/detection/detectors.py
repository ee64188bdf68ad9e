"""Recognises outputs that hold detections, from `postprocess.nms` or an NMS inside the model."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.detection.box_matching import Detections, Thresholds
from trtbuild.data import Array, Arrays
from trtbuild.graph import walk
from trtbuild.recipe.schema.processing import BOXES, CLASSES, COUNT, DETECTIONS, EXTRAS, SCORES, Nms


@dataclass(frozen=True)
class Detector:
    """Describes which outputs hold detections, and how to read them."""

    outputs: Sequence[str]
    """The names of the outputs, with the output that holds the boxes first."""
    read_images: Callable[[Arrays], list[Detections]]
    """Splits the outputs into each image's detections. It raises ValueError if they are malformed.
    """
    thresholds: Thresholds
    is_unpadded: bool = False
    """Whether the outputs hold one image's boxes and no more, so that their length varies."""
    is_matched_in_fp32: bool = False
    """Whether boxes are matched by IoU in fp32 too, as nothing else allows for their near ties."""


def of_recipe(nms: Nms, outputs: Collection[str]) -> Detector:
    """Describe the detection outputs that the recipe's `postprocess.nms` adds."""
    names = [BOXES, *(name for name in DETECTIONS if name in outputs and name != BOXES)]
    return Detector(
        names, _from_padded_lists, Thresholds(nms.score, nms.iou, nms.limit, nms.agnostic)
    )


def of_model(
    node: gs.Node, outputs: Collection[str], references: Sequence[Arrays], *, has_two_stages: bool
) -> Detector | None:
    """Describe the detection outputs that follow a model's own NonMaxSuppression node.

    Return None unless they are laid out as in Ultralytics or torchvision. `has_two_stages` says
    that layers follow an NMS, as in an R-CNN, which hides that NMS from the search for near ties.
    """
    arrays = {name: values for name, values in references[0].items() if name in outputs}
    roles = {(v.shape[1:], v.dtype.kind): name for name, v in arrays.items()}
    names = [roles.get(role, "") for role in (((4,), "f"), ((), "f"), ((), "i"))]
    first = next(iter(arrays.values()), np.zeros(()))
    extras = [name for name in arrays if name not in names]  # These are masks or keypoints.
    is_unpadded = all(names) and all(
        each[name].dtype.kind == "f" and each[name].shape[:1] == each[names[0]].shape[:1]
        for each in references
        for name in extras
    )
    if is_unpadded:
        names += extras
        read = partial(_from_separate_outputs, names)
        limit = max(len(each[names[0]]) for each in references)
    elif len(arrays) == 1 and first.ndim == 3 and first.shape[2] >= 6:
        names, limit = list(arrays), first.shape[1]
        read = partial(_from_one_table, names[0])
    else:
        return None
    try:
        images = [image for each in references for image in read(each)]
    except ValueError:
        return None
    iou = walk.scalar(walk.optional(node, 3))
    if iou is None or any((each.boxes[:, 2:] < each.boxes[:, :2]).any() for each in images):
        return None
    thresholds = Thresholds(_score_threshold(node), iou, limit or None, agnostic=False)
    return Detector(names, read, thresholds, is_unpadded, is_matched_in_fp32=has_two_stages)


def _score_threshold(node: gs.Node) -> float:
    """Return the NMS node's score threshold, or that of the nearest Greater node before it."""
    if (threshold := walk.scalar(walk.optional(node, 4))) is not None:
        return threshold
    pending, seen = deque([node.inputs[1]]), set()
    while pending:
        if (producer := walk.producer(pending.popleft())) and producer.name not in seen:
            seen.add(producer.name)
            if producer.op == "Greater" and type(least := walk.scalar(producer.inputs[1])) is float:
                return least
            pending += producer.inputs
    return 0.0


def _from_padded_lists(outputs: Arrays) -> list[Detections]:
    columns = [outputs[name] for name in (BOXES, SCORES, CLASSES, EXTRAS) if name in outputs]
    images = []
    for count, *rows in zip(outputs[COUNT][:, 0], *columns, strict=True):
        if not 0 <= count <= len(rows[0]) or any(each[count:].any() for each in rows):
            raise ValueError(
                f"an image's list of boxes is not padded with zeros after its {count} detection(s)"
            )
        images.append(checked_detections(*(each[:count] for each in rows)))
    return images


def _from_separate_outputs(names: Sequence[str], outputs: Arrays) -> list[Detections]:
    boxes, scores, classes, *others = (outputs[name] for name in names)
    if any(len(each) != len(boxes) for each in others):
        raise ValueError(f"an image's {len(boxes)} boxes have another number of masks or keypoints")
    columns = [each.reshape(len(boxes), math.prod(each.shape[1:])) for each in others]
    found = checked_detections(boxes, scores, classes, np.hstack(columns) if columns else None)
    has_masks = len(others) == 1 and others[0].ndim == 4 and others[0].size
    return [replace(found, outlines=_outlines(others[0])) if has_masks else found]


def _outlines(masks: Array) -> Array:
    """Return how many empty rows and columns lie on each side of each [1, height, width] mask."""
    rows, columns = ((masks != 0).any(axes) for axes in ((1, 3), (1, 2)))
    return np.stack([each[:, ::step].argmax(1) for each in (rows, columns) for step in (1, -1)], 1)


def _from_one_table(name: str, outputs: Arrays) -> list[Detections]:
    filled = (rows[rows.any(1)] for rows in outputs[name])
    return [checked_detections(rows[:, :4], rows[:, 4], rows[:, 5], rows[:, 6:]) for rows in filled]


def checked_detections(
    boxes: Array, scores: Array, classes: Array, extras: Array | None = None
) -> Detections:
    """Return one image's detections as floats, and raise ValueError if they are malformed."""
    if not len(boxes) == len(scores) == len(classes):
        raise ValueError(
            f"an image's list of {len(boxes)} boxes has a different length from its scores "
            f"({len(scores)}) or its classes ({len(classes)})"
        )
    if (np.diff(scores.astype(float)) > 0).any():
        raise ValueError("an image's list of boxes is not sorted by score")
    if (classes.astype(float) % 1).any():
        raise ValueError("a detection has a class that is not an integer")
    extras = boxes[:, :0] if extras is None else extras
    return Detections(*(each.astype(float) for each in (boxes, scores, classes, extras)))
