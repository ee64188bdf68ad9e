"""Recognises the outputs of an NMS plugin node, such as EfficientNMS_TRT, as detections."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.detection.box_matching import Detections, Thresholds
from trtbuild.accuracy.detection.detectors import Detector, checked_detections
from trtbuild.data import Arrays
from trtbuild.graph import known_plugins, walk
from trtbuild.graph.known_plugins import nms


def of_graph(graph: gs.Graph, references: Sequence[Arrays]) -> Detector | None:
    """Describe the detection outputs of a graph that ends in an NMS plugin, or else return None."""
    names = {id(_before_casts(tensor)): tensor.name for tensor in graph.outputs}
    for node in reversed(graph.nodes):
        if node.op in nms.DEFINITIONS and known_plugins.is_defined(node):
            outputs = [names.get(id(tensor), "") for tensor in node.outputs]
            return _of_node(node, outputs, references)
    return None


def _of_node(node: gs.Node, outputs: list[str], references: Sequence[Arrays]) -> Detector | None:
    if len(outputs) < 2 or not all(each.keys() >= set(outputs) for each in references):
        return None
    if node.op == nms.MMDEPLOY:
        read = partial(_from_a_table, outputs)
    elif len(outputs) == 4:
        outputs = [*outputs[1:], outputs[0]]  # A detector lists its boxes first.
        read = partial(_from_counted_lists, outputs, 0 if node.op == nms.EFFICIENT else -1)
    else:
        return None
    try:
        images = [image for each in references for image in read(each)]
    except ValueError:
        return None
    if any((each.boxes[:, 2:] < each.boxes[:, :2]).any() for each in images):
        return None  # A flipped box has no IoU with anything, so it cannot be matched.
    given = nms.Settings.of(node)
    thresholds = Thresholds(given.score, given.iou, given.limit, given.is_agnostic)
    return Detector(outputs, read, thresholds, is_matched_in_fp32=True)


def _not_padded(count: int) -> ValueError:
    return ValueError(f"an image's list of boxes is not padded after its {count} detection(s)")


def _before_casts(tensor: gs.Tensor) -> gs.Tensor:
    while producer := walk.producer(tensor, "Cast", "Identity"):
        tensor = producer.inputs[0]
    return tensor


def _from_counted_lists(names: Sequence[str], no_class: int, outputs: Arrays) -> list[Detections]:
    *columns, counts = (outputs[name] for name in names)
    images = []
    for boxes, scores, classes, count in zip(*columns, counts.ravel().astype(int), strict=True):
        padding = boxes[count:], scores[count:], classes[count:] - no_class
        if not 0 <= count <= len(boxes) or any(map(np.any, padding)):
            raise _not_padded(count)
        images.append(checked_detections(boxes[:count], scores[:count], classes[:count]))
    return images


def _from_a_table(names: Sequence[str], outputs: Arrays) -> list[Detections]:
    """Parse the outputs of mmdeploy's NMS plugin into each image's detections.

    The outputs are rows of (x1, y1, x2, y2, score), the labels, and optionally the box indices.
    """
    images = []
    for table, labels, *indices in zip(*(outputs[name] for name in names), strict=True):
        count = int((labels >= 0).sum())
        if table[count:].any() or any((each[count:] != -1).any() for each in (labels, *indices)):
            raise _not_padded(count)
        extras = indices[0][:count, None] if indices else None
        images.append(
            checked_detections(table[:count, :4], table[:count, 4], labels[:count], extras)
        )
    return images
