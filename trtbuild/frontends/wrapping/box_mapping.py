"""Maps an Ultralytics model's boxes back to the original frame's pixels, when there is no NMS."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array, Arrays
from trtbuild.data.sizing import Placement, Sizing
from trtbuild.errors import Key, RecipeError
from trtbuild.frontends.wrapping.detection_head import Shapes
from trtbuild.graph.formula import Formula
from trtbuild.records.labels import class_names

_TASKS = ("detect", "segment", "pose", "obb")
_KINDS = "xywhs-"
"""The codes for what a column holds: x, y, width, height, a rotated box's side, or (`-`) a value
that is not in pixels."""


@dataclass(frozen=True)
class BoxMapping:
    """Describes which columns of an output hold pixel coordinates, and rescales them."""

    output: str
    axis: int
    """The axis along which each box's values lie."""
    groups: tuple[str, ...]
    """One string for each group of columns, such as the box or the scores, with a code from
    `_KINDS` for each column."""

    def apply(self, outputs: Arrays, placements: Sequence[Placement]) -> Arrays:
        """Return the outputs with the boxes mapped back to the image before resizing."""
        down, across = placements
        x, y = across.frame / across.resized, down.frame / down.resized
        side = (across.frame + down.frame) / (across.resized + down.resized)
        kinds, values = self._indices("".join(self.groups)), outputs[self.output]
        offsets = np.array([across.offset, down.offset, 0, 0, 0, 0])[kinds]
        gains = np.array([x, y, x, y, side, 1])[kinds]
        return outputs | {self.output: ((values - offsets) * gains).astype(values.dtype)}

    def append(self, op: Formula, placements: Sequence[Placement]) -> None:
        """Add nodes that map the boxes back to the original image, as `apply` does in numpy.

        Boxes, scores and keypoints get separate nodes, so that the accuracy check compares each at
        its own scale.
        """
        down, across = (Placement(*(op.cast(n, np.float32) for n in place)) for place in placements)
        x, y = op.Div(across.frame, across.resized), op.Div(down.frame, down.resized)
        side = op.Div(op.Add(across.frame, down.frame), op.Add(across.resized, down.resized))
        offsets = op.Concat(across.offset, down.offset, np.zeros(4, np.float32), axis=0)
        gains = op.Concat(x, y, x, y, side, np.ones(1, np.float32), axis=0)
        index = [tensor.name for tensor in op.graph.outputs].index(self.output)
        head, parts, start = op.graph.outputs[index], [], 0
        head.name += "/unmoved"
        for group in self.groups:
            part, start = op.slice(head, self.axis, start, start + len(group)), start + len(group)
            if group.strip("-"):
                offset, gain = (op.Gather(each, self._indices(group)) for each in (offsets, gains))
                part = op.cast(op.Mul(op.Sub(op.cast(part, np.float32), offset), gain), head.dtype)
            parts.append(part)
        op.graph.outputs[index] = result = gs.Variable(self.output, head.dtype, head.shape)
        op.replace(result, op.Concat(*parts, axis=self.axis))

    def _indices(self, columns: str) -> Array:
        indices = np.array([_KINDS.index(kind) for kind in columns], np.int64)
        return indices[:, np.newaxis] if self.axis == 1 else indices


def are_described(metadata: Mapping[str, str]) -> bool:
    """Return whether the model's Ultralytics metadata names a task that outputs boxes."""
    return metadata.get("task") in _TASKS


def find(
    metadata: Mapping[str, str], shapes: Shapes, sizing: Sizing, key: Key
) -> BoxMapping | None:
    """Find the output that holds pixel coordinates, from the model's Ultralytics metadata.

    Return how to map its boxes back to the original image, or None if no output needs that.
    """
    task, is_stretched = metadata["task"], len(sizing.resize) == 2
    if re.search("rt-?detr", f"{metadata.get('head')} {metadata.get('description')}", re.I):
        if is_stretched and not sizing.crop:
            return None  # Its boxes are fractions of the image, so they fit the frame too.
        raise RecipeError(
            "RT-DETR expects the whole image stretched to its input size, with no crop or "
            "letterbox, since its boxes are fractions of that input",
            fix=f"write `resize: {list(sizing.size)}, antialias: false`",
            key=key,
        )
    if task == "obb" and is_stretched:
        raise RecipeError(
            "oriented boxes in a stretched image are not rectangles in the original frame",
            fix=f"write `letterbox: {list(sizing.size)}` in place of `resize`",
            key=(*key, "resize"),
        )
    is_final = metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")
    box = "xyss" if task == "obb" else "xyxy" if is_final else "xywh"
    points = [int(number) for number in re.findall(r"\d+", metadata.get("kpt_shape", ""))]
    keypoints = "xy-"[: points[1]] * points[0] if len(points) == 2 else ""
    # A final detection has a score and a class. A raw head has a score for each class.
    axis, scores = (2, 2) if is_final else (1, len(class_names(metadata)))
    known = len(box) + scores + len(keypoints) + (task == "obb")
    most = math.inf if task == "segment" or not scores else known
    for name, shape in shapes.items():
        if len(shape) == 3 and known <= shape[axis] <= most:
            groups = box, "-" * (shape[axis] - len(box) - len(keypoints)), keypoints
            return BoxMapping(name, axis, tuple(filter(None, groups)))
    return None
