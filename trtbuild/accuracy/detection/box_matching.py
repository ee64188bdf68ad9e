"""Matches two lists of detections by class and overlap."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtbuild.accuracy.allowances import (
    BOX_CORNER,
    MASK_EDGE,
    MOVED_BOXES,
    SCORE_THRESHOLD,
    Allowance,
)
from trtbuild.data import Array
from trtbuild.records.accuracy import DetectionCounts

_SAME_OBJECT = 0.5  # Two boxes can match only at this IoU or above.
_MAX_CORNER_ERROR = 0.25  # This is a fraction of the box's longer side, whatever the tolerance.
_MAX_SCORE_ERROR = 3  # A score that is off by more than this many tolerances is wrong.
_MAX_EXTRAS_ERROR = 2  # This bounds the relative error of keypoints or mask weights.


@dataclass(frozen=True)
class Detections:
    """Holds the detections of one image, with the highest score first."""

    boxes: Array
    scores: Array
    classes: Array
    extras: Array
    outlines: Array | None = None
    """For masks that are pasted into the image: how far each lies from the four borders."""


@dataclass(frozen=True)
class Thresholds:
    """Holds the settings of the NMS that produced the detections."""

    score: float
    iou: float
    limit: int | None
    agnostic: bool


@dataclass(frozen=True)
class MatchedImage:
    """Holds the result of matching one image's detections with the reference's."""

    actual: Detections
    expected: Detections
    tally: DetectionCounts
    raw_error: float
    """The worst relative error of any pair's corner, extra columns or score."""
    allowances: frozenset[Allowance]
    classes: list[int]
    """The class of each reference box whose score is safely above the threshold."""
    changed_classes: list[int]
    """The class of each reference box that was lost or has moved."""


def overlaps(one: Array, other: Array) -> Array:
    """Return the matrix of IoUs between two lists of boxes, each given as (x1, y1, x2, y2)."""
    one, other = one.astype(float)[:, None], other.astype(float)[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((each[..., 2:] - each[..., :2]).clip(0).prod(-1) for each in (one, other)) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def match(
    actual: Detections, expected: Detections, thresholds: Thresholds, tolerance: float
) -> MatchedImage:
    """Match one image's boxes with the reference's, and count the missing, extra and moved ones.

    A box is not counted if rounding could explain it: its score is near the threshold, or NMS could
    have suppressed it either way. A matched pair that differs by more than rounding can explain
    counts as one missing (`lost`) and one extra (`gained`).
    """
    margin, partners = min(tolerance, SCORE_THRESHOLD.size), _partners(actual, expected, tolerance)
    reverse_partners = np.full(len(actual.scores), -1)
    reverse_partners[partners[partners >= 0]] = np.flatnonzero(partners >= 0)
    is_confident = _is_confident(expected, actual, thresholds, margin)
    lost = is_confident & _is_unexplained(
        expected, actual, partners, reverse_partners, thresholds, margin
    )
    gained = _is_confident(actual, expected, thresholds, margin)
    gained &= _is_unexplained(actual, expected, reverse_partners, partners, thresholds, margin)
    allowances = set()
    if ((partners < 0) & ~lost).any() or ((reverse_partners < 0) & ~gained).any():
        allowances.add(SCORE_THRESHOLD)

    paired = np.flatnonzero(partners >= 0)
    corners, extras, scores = _errors(actual, expected, partners)
    if (is_on_other_pixels := _pasted_a_pixel_apart(actual, expected, partners)).any():
        extras[is_on_other_pixels] = 0
        allowances.add(MASK_EDGE)
    shifts = np.maximum(corners, extras)
    is_shifted = shifts > min(BOX_CORNER.size * tolerance, _MAX_CORNER_ERROR)
    overlap = overlaps(expected.boxes[paired], actual.boxes[partners[paired]]).diagonal()
    may_be_a_neighbour = (overlap > thresholds.iou - margin) | (
        corners <= BOX_CORNER.size * tolerance
    )
    is_wrong = (scores > _MAX_SCORE_ERROR * tolerance) | (extras > _MAX_EXTRAS_ERROR)
    is_wrong |= is_shifted & ~may_be_a_neighbour
    is_wrong &= is_confident[paired]
    lost[paired[is_wrong]] = gained[partners[paired[is_wrong]]] = True
    moved = np.zeros_like(lost)
    moved[paired] = (is_shifted | (scores > tolerance)) & is_confident[paired] & ~is_wrong
    if moved.any():
        allowances.add(MOVED_BOXES)
    if ((shifts > tolerance) & ~is_shifted).any():
        allowances.add(BOX_CORNER)

    tally = DetectionCounts(
        pictures=1,
        expected=int(is_confident.sum()),
        lost=int(lost.sum()),
        gained=int(gained.sum()),
        moved=int(moved.sum()),
        matched=len(paired),
        error=float(np.maximum(shifts / BOX_CORNER.size, scores).sum()),
    )
    return MatchedImage(
        actual,
        expected,
        tally,
        raw_error=float(np.maximum(shifts, scores).max(initial=0)),
        allowances=frozenset(allowances),
        classes=expected.classes[is_confident].astype(int).tolist(),
        changed_classes=expected.classes[lost | moved].astype(int).tolist(),
    )


def _partners(actual: Detections, expected: Detections, tolerance: float) -> Array:
    """Return for each expected box the index of its match in `actual`, or -1 if it has none.

    Matching is greedy, starting with the most similar pair.
    """
    closeness = overlaps(expected.boxes, actual.boxes)
    # Clipping to the frame may leave a box with no area, and several boxes with the same corners.
    distance = np.abs(expected.boxes[:, None] - actual.boxes).max(2, initial=0)
    shift = distance / _longer_side(expected.boxes)[:, None]
    closeness = np.where(shift <= tolerance, 1 - shift, closeness)
    closeness *= expected.classes[:, None] == actual.classes
    rows, columns = np.nonzero(closeness >= _SAME_OBJECT)
    merit = closeness[rows, columns] - np.abs(expected.scores[rows] - actual.scores[columns])
    partners, order = np.full(len(expected.scores), -1), np.argsort(-merit, kind="stable")
    for row, column in zip(rows[order], columns[order], strict=True):
        if partners[row] < 0 and column not in partners:
            partners[row] = column
    return partners


def _is_confident(
    detections: Detections, other: Detections, thresholds: Thresholds, margin: float
) -> Array:
    """Mark the boxes whose score is far enough above the cut-off that rounding cannot drop them.

    The cut-off is the score threshold or, if `other` holds the maximum number of detections, the
    lowest score in `other`.
    """
    cut = (
        max(other.scores[-1], thresholds.score)
        if len(other.scores) == thresholds.limit
        else thresholds.score
    )
    return detections.scores > cut + margin * max(1, abs(cut))


def _is_unexplained(
    detections: Detections,
    other: Detections,
    partners: Array,
    reverse_partners: Array,
    thresholds: Thresholds,
    margin: float,
) -> Array:
    """Mark the unmatched boxes that no box in the other list could have suppressed in NMS."""
    may_suppress = overlaps(detections.boxes, other.boxes) > thresholds.iou - margin
    may_suppress &= other.scores >= detections.scores[:, None] - margin
    may_suppress &= (detections.classes[:, None] == other.classes) | thresholds.agnostic
    # A box that is in both lists explains nothing if it would have suppressed this one in both.
    shared = reverse_partners >= 0
    may_suppress[:, shared] &= (
        overlaps(detections.boxes, detections.boxes[reverse_partners[shared]])
        <= thresholds.iou + margin
    )
    return (partners < 0) & ~may_suppress.any(1)


def _errors(actual: Detections, expected: Detections, partners: Array) -> tuple[Array, ...]:
    """Return the relative errors of matched boxes: corners, extras (such as keypoints), scores."""
    paired, found = partners >= 0, partners[partners >= 0]
    boxes, extras, scores = expected.boxes[paired], expected.extras[paired], expected.scores[paired]
    shift = np.abs(actual.boxes[found] - boxes).max(1, initial=0) / _longer_side(boxes)
    sizes = np.linalg.norm(extras, axis=1)
    others = np.linalg.norm(actual.extras[found] - extras, axis=1) / np.where(sizes, sizes, 1)
    return shift, others, np.abs(actual.scores[found] - scores) / np.abs(scores).clip(1)


def _pasted_a_pixel_apart(actual: Detections, expected: Detections, partners: Array) -> Array:
    """Mark the matched masks that lie one pixel apart because a box's corner rounded the other way.

    A corner that is off by 0.01 pixels does that about once in a hundred. If more masks have moved
    than the corners can explain, none is marked.
    """
    paired, found = partners >= 0, partners[partners >= 0]
    if actual.outlines is None or expected.outlines is None:
        return np.zeros(len(found), bool)
    gaps = np.abs(actual.boxes[found] - expected.boxes[paired]).sum(1)
    is_apart = np.abs(actual.outlines[found] - expected.outlines[paired]).max(1, initial=0) == 1
    likely = gaps.sum()
    return is_apart & (is_apart.sum() <= np.ceil(likely + MASK_EDGE.size * np.sqrt(likely)))


def _longer_side(boxes: Array) -> Array:
    """Return each box's longer side, which is the scale for its corner errors.

    The result is at least 1/32 of the box's coordinates, since rounding error grows with them.
    """
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], np.abs(boxes[:, 2:]) / 32)
    return sides.max(1, initial=1e-12)
