"""Graphs with plugin nodes, and the plugins in plain Python, written from their makers' kernels."""

import numpy as np
import onnx.helper

from support import graphs
from trtbuild.graph.io.skeleton import Skeleton


def model(text, opset=17, **weights):
    parsed = graphs.model(text, opset, **weights)
    domains = {node.domain for node in parsed.graph.node} - {""}
    parsed.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in domains)
    return parsed


def graph(text, opset=17, **weights):
    return Skeleton(model(text, opset, **weights), {}).to_graph()


def written(attributes):
    return ", ".join(f"{name}={value}" for name, value in attributes.items())


def _iou(one, other, pixel):
    def area(low, high):
        return np.prod(high - low + pixel) if (high >= low).all() else 0

    shared = area(np.maximum(one[:2], other[:2]), np.minimum(one[2:], other[2:]))
    return shared and shared / (area(one[:2], one[2:]) + area(other[:2], other[2:]) - shared)


def _in_order(box):
    return np.concatenate([np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])])


def _by_score(found):
    return sorted(found, key=lambda each: -each[0])


def _padded(rows, limit, empty):
    return np.array([*rows[:limit], *[empty] * (limit - len(rows))], np.float32)


def efficient_nms(boxes, scores, anchors, attributes):
    """One image's detections, as rows of four coordinates, a score and a class, and their count."""
    given = {"background_class": -1, "box_coding": 0, "class_agnostic": 0} | attributes
    if given.get("score_activation"):
        scores = 1 / (1 + np.exp(-scores))
    found = []
    for (index, label), score in np.ndenumerate(scores):
        box = boxes[index] if boxes.ndim == 2 else boxes[index, label]
        if anchors is not None and given["box_coding"]:
            centre, size = anchors[index, :2], anchors[index, 2:]
            box = np.concatenate([box[:2] * size + centre, np.exp(box[2:]) * size])
        elif anchors is not None:
            box = _in_order(box) + _in_order(anchors[index])
        if given["box_coding"]:
            box = np.concatenate([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2])
        if score >= given["score_threshold"] and label != given["background_class"]:
            found.append((score, label, box))
    kept, limit = [], given["max_output_boxes"]
    for score, label, box in _by_score(found)[:5000]:
        rivals = [each for _, kind, each in kept if kind == label or given["class_agnostic"]]
        overlaps = (_iou(_in_order(box), _in_order(each), 0) for each in rivals)
        if len(kept) < limit and all(each < given["iou_threshold"] for each in overlaps):
            kept.append((score, label, box))
    return _padded([[*box, score, label] for score, label, box in kept], limit, [0] * 6), len(kept)


def batched_nms(boxes, scores, *, least, iou, top, limit, background, pixel=0, sorts=True):
    """One image's detections, as rows of four coordinates, a score, a class and a box's index."""
    measured = _in_order if sorts else np.asarray
    found = []
    for label in set(range(scores.shape[1])) - {background}:
        column, kept = label % boxes.shape[1], []
        for score, index in _by_score(zip(scores[:, label], range(len(boxes)), strict=True))[:top]:
            box = boxes[index, column]
            if score > least and all(_iou(measured(box), each, pixel) <= iou for each in kept):
                kept.append(measured(box))
                found.append((score, [*box, score, label, column * len(boxes) + index]))
    return _padded([row for _, row in _by_score(found)], limit, [0] * 5 + [-1, -1])
