"""Matches two lists of detections by class and overlap."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtbuild.data import Array
from trtbuild.records.accuracy import Tally

_SAME_OBJECT = 0.5  # the usual IoU of a match
_WIDEST_ALLOWANCE = 0.05  # at a threshold
_MOVED = 5  # tolerances, of a box's longer side or of the size of its extra columns
_FARTHEST = 0.25


@dataclass(frozen=True)
class Detections:
    """Those of one picture, the best first."""

    boxes: Array
    scores: Array
    classes: Array
    extras: Array


@dataclass(frozen=True)
class Thresholds:
    """Those of the NMS that made the lists."""

    score: float
    iou: float
    limit: int | None
    agnostic: bool


def overlaps(one: Array, other: Array) -> Array:
    """The IoU of each pair of boxes, which are given by their corners."""
    one, other = one.astype(float)[:, None], other.astype(float)[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((each[..., 2:] - each[..., :2]).clip(0).prod(-1) for each in (one, other)) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def tally(actual: Detections, expected: Detections, rule: Thresholds, tolerance: float) -> Tally:
    """A box near the score threshold may come and go. So may one that near ties suppress."""
    allowance, partners = min(tolerance, _WIDEST_ALLOWANCE), _partners(actual, expected, tolerance)
    back = np.full(len(actual.scores), -1)
    back[partners[partners >= 0]] = np.flatnonzero(partners >= 0)
    is_firm = _is_firm(expected, actual, rule, allowance)
    lost = is_firm & _is_unexplained(expected, actual, partners, back, rule, allowance)
    gained = _is_firm(actual, expected, rule, allowance)
    gained &= _is_unexplained(actual, expected, back, partners, rule, allowance)
    shift, drift = _errors(actual, expected, partners)
    moved = (shift > min(_MOVED * tolerance, _FARTHEST)) | (drift > tolerance)
    return Tally(
        pictures=1,
        expected=int(is_firm.sum()),
        lost=int(lost.sum()),
        gained=int(gained.sum()),
        moved=int(moved[is_firm[partners >= 0]].sum()),
        matched=len(shift),
        error=float(np.maximum(shift / _MOVED, drift).sum()),
    )


def _partners(actual: Detections, expected: Detections, tolerance: float) -> Array:
    """For each expected box the actual one, or -1. The closest pairs are made first."""
    closeness = overlaps(expected.boxes, actual.boxes)
    # Clipping to the frame may leave a box with no area, and several boxes with the same corners.
    distance = np.abs(expected.boxes[:, None] - actual.boxes).max(2, initial=0)
    closeness[distance <= tolerance * _longer_side(expected.boxes)[:, None]] = 1
    closeness *= expected.classes[:, None] == actual.classes
    rows, columns = np.nonzero(closeness >= _SAME_OBJECT)
    merit = closeness[rows, columns] - np.abs(expected.scores[rows] - actual.scores[columns])
    partners, order = np.full(len(expected.scores), -1), np.argsort(-merit, kind="stable")
    for row, column in zip(rows[order], columns[order], strict=True):
        if partners[row] < 0 and column not in partners:
            partners[row] = column
    return partners


def _is_firm(own: Detections, other: Detections, rule: Thresholds, allowance: float) -> Array:
    """In a list that is full, the last score is the threshold."""
    cut = max(other.scores[-1], rule.score) if len(other.scores) == rule.limit else rule.score
    return own.scores > cut + allowance * max(1, abs(cut))


def _is_unexplained(
    own: Detections,
    other: Detections,
    partners: Array,
    back: Array,
    rule: Thresholds,
    allowance: float,
) -> Array:
    """The boxes that the other list lacks, though none of its boxes may have suppressed them."""
    may_suppress = overlaps(own.boxes, other.boxes) > rule.iou - allowance
    may_suppress &= other.scores >= own.scores[:, None] - allowance
    may_suppress &= (own.classes[:, None] == other.classes) | rule.agnostic
    # A box that this list has too explains nothing, if it should have suppressed here as well.
    shared = back >= 0
    may_suppress[:, shared] &= overlaps(own.boxes, own.boxes[back[shared]]) <= rule.iou + allowance
    return (partners < 0) & ~may_suppress.any(1)


def _errors(actual: Detections, expected: Detections, partners: Array) -> tuple[Array, Array]:
    """For each pair, the relative error of its corners and extra columns, and that of its score."""
    rows, found = partners >= 0, partners[partners >= 0]
    boxes, extras, scores = expected.boxes[rows], expected.extras[rows], expected.scores[rows]
    shift = np.abs(actual.boxes[found] - boxes).max(1, initial=0) / _longer_side(boxes)
    sizes = np.linalg.norm(extras, axis=1)
    others = np.linalg.norm(actual.extras[found] - extras, axis=1) / np.where(sizes, sizes, 1)
    return np.maximum(shift, others), np.abs(actual.scores[found] - scores) / np.abs(scores).clip(1)


def _longer_side(boxes: Array) -> Array:
    """A small box far from the origin is held to the precision that its coordinates can have."""
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], np.abs(boxes[:, 2:]) / 32)
    return sides.max(1, initial=1e-12)
