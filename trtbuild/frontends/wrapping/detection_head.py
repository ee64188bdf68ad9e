"""Finds the boxes and the scores among a detector's outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.recipe.schema.processing import Nms
from trtbuild.records.labels import class_names

KEY = ("postprocess", "nms")
Shapes = Mapping[str, tuple[int, ...]]
_LAYOUTS = {
    "yolov8": "one output of [batch, 4 + classes, boxes]",
    "yolov5": "one output of [batch, boxes, 5 + classes]",
    "separate": "boxes of [batch, boxes, 4], and scores of [batch, boxes, classes]",
}


class Columns(NamedTuple):
    """A slice of a detector's output, such as every box's 4 coordinates or class scores."""

    output: str
    axis: int
    """The axis of the columns. It is 2 for scores of shape [batch, boxes], which have no such
    axis."""
    start: int
    end: int


@dataclass(frozen=True)
class DetectionHead:
    """Says where a detector's outputs hold the boxes, the scores and any extra values."""

    boxes: Columns
    scores: Columns
    objectness: Columns | None = None
    extras: Columns | None = None
    keypoints: int | None = None

    @property
    def outputs(self) -> set[str]:
        return {self.boxes.output, self.scores.output}


def find(nms: Nms, shapes: Shapes, metadata: Mapping[str, str]) -> DetectionHead:
    """Find the boxes and scores in the model's outputs, laid out as `nms.format` says.

    Raise RecipeError unless exactly one reading fits. `shapes` are the output shapes for a typical
    input, where there are assumed to be more boxes than values per box.
    """
    for key in ("output", "scores"):
        if (name := getattr(nms, key)) and name not in shapes:
            raise RecipeError(
                f"the model has no output `{name}`", fix=suggest(name, shapes), key=(*KEY, key)
            )
    found = _heads(nms, nms.format, shapes, metadata)
    described = listed(f"`{name}` {list(shape)}" for name, shape in shapes.items())
    if len(found) > 1:
        keys = "`output` and `scores`" if nms.format == "separate" else "`output`"
        raise RecipeError(
            f"several outputs could be the detection head: {described}",
            fix=f"name it with {keys}",
            key=KEY,
        )
    if not found:
        others = [f"`format: {each}`" for each in _LAYOUTS if _heads(nms, each, shapes, metadata)]
        classes = f", with {nms.classes} classes" if nms.classes else ""
        raise RecipeError(
            f"`format: {nms.format}` needs {_LAYOUTS[nms.format]}{classes}, but the model gives "
            f"{described}",
            fix=f"write a format that fits those outputs: {' or '.join(others)}"
            if others
            else "no format fits these output shapes. The formats are:\n"
            + "\n".join(map(": ".join, _LAYOUTS.items())),
            key=(*KEY, "format"),
        )
    head = found[0]
    extras = head.extras.end - head.extras.start if head.extras else 0
    if head.keypoints and (not extras or extras % head.keypoints):
        raise RecipeError(
            f"the {extras} extra column(s) after each box's class scores cannot be split into "
            f"keypoints of {head.keypoints} values",
            fix="set `classes` to the number of columns that are class scores",
            key=(*KEY, "keypoints"),
        )
    return head


def _heads(nms: Nms, form: str, shapes: Shapes, metadata: Mapping[str, str]) -> list[DetectionHead]:
    rank_3 = {n: s for n, s in shapes.items() if len(s) == 3 and nms.output in (None, n)}
    if form == "separate":
        return [
            DetectionHead(Columns(name, 2, 0, 4), scores)
            for name, shape in rank_3.items()
            for other in shapes
            if shape[2] == 4 and other != name and nms.scores in (None, other)
            if (scores := _scores(other, shapes[other], shape[1], nms.classes))
        ]
    if metadata.get("end2end") == "True" or metadata.get("task") in ("obb", "classify"):
        raise RecipeError(
            "`postprocess.nms` does not apply to this model: its metadata says it is an end-to-end "
            "detector, an oriented-box detector or a classifier",
            fix="remove `postprocess`",
            key=KEY,
        )
    axis, first = (1, 4) if form == "yolov8" else (2, 5)
    stated = nms.classes or len(class_names(metadata))
    points = re.findall(r"\d+", metadata.get("kpt_shape", ""))[1:]
    heads = []
    for name, shape in rank_3.items():
        columns, end = shape[axis], first + (stated or shape[axis] - first)
        if first < end <= columns and (columns <= shape[3 - axis] or (stated and end == columns)):
            heads += [
                DetectionHead(
                    boxes=Columns(name, axis, 0, 4),
                    scores=Columns(name, axis, first, end),
                    objectness=Columns(name, axis, 4, 5) if form == "yolov5" else None,
                    extras=Columns(name, axis, end, columns) if end < columns else None,
                    keypoints=nms.keypoints or next(map(int, points), None),
                )
            ]
    return heads


def _scores(name: str, shape: tuple[int, ...], boxes: int, classes: int | None) -> Columns | None:
    if shape[1:] == (boxes,):
        return Columns(name, 2, 0, 1)
    if len(shape) != 3:
        return None
    for axis in (2, 1):
        if shape[3 - axis] == boxes and (classes or 0) <= shape[axis]:
            return Columns(name, axis, 0, classes or shape[axis])
    return None
