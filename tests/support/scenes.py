"""Made-up heads of detectors, and greedy NMS written as plainly as can be."""

import numpy as np

from support import graphs


def crowd(images=2, boxes=200, classes=3, seed=0):
    """As YOLOv8 lays it out: [image, cx cy w h and the scores, box]."""
    rng = np.random.default_rng(seed)
    centres, sides = (rng.uniform(*r, (images, 2, boxes)) for r in ((50, 200), (30, 90)))
    scores = rng.random((images, classes, boxes)) ** 4
    return np.concatenate([centres, sides, scores], 1).astype(np.float32)


def chain(boxes=200, classes=3):
    """Each box overlaps only its neighbours, and scores less than the one before it."""
    head = np.zeros((1, 4 + classes, boxes), np.float32)
    head[0, 0], head[0, 1:4] = 50 + 10 * np.arange(boxes), 40
    head[0, 4] = np.linspace(0.95, 0.5, boxes)
    return head


def passing_on(**shapes):
    """A model that returns its inputs. The output of `x` is `x_out`."""
    sides = (", ".join(f"float[{s}] {n}{end}" for n, s in shapes.items()) for end in ("", "_out"))
    nodes = " ".join(f"{name}_out = Identity({name})" for name in shapes)
    return graphs.model("({}) => ({}) {{ {} }}".format(*sides, nodes))


def corners_of(head):
    return np.concatenate([head[:2] - head[2:4] / 2, head[:2] + head[2:4] / 2]).T


def iou(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def greedy(head, *, score=0.25, threshold=0.45, limit=100, agnostic=False):
    """The indices of the boxes that stay in one image's head."""
    boxes, scores, labels, kept = corners_of(head), head[4:].max(0), head[4:].argmax(0), []
    for box in np.argsort(-scores, kind="stable"):
        rivals = (other for other in kept if agnostic or labels[other] == labels[box])
        if scores[box] > score and all(iou(boxes[box], boxes[r]) <= threshold for r in rivals):
            kept.append(box)
    return kept[:limit]


def pasted_masks(lefts, shift=0):
    """Detections whose masks fill their boxes, with corners rounded down as in torchvision."""
    boxes = np.array([(left, 5 * i, left + 4.5, 5 * i + 4) for i, left in enumerate(lefts)])
    masks = np.zeros((len(boxes), 1, 5 * len(boxes), 32))
    for mask, (left, top, right, bottom) in zip(masks, boxes.astype(int), strict=True):
        mask[0, top:bottom, left + shift : right + shift] = 0.5
    scores, classes = np.linspace(0.9, 0.8, len(boxes)), np.zeros(len(boxes))
    outputs = {"boxes": boxes, "scores": scores, "classes": classes, "masks": masks}
    return {name: values.astype(np.float32) for name, values in outputs.items()}
