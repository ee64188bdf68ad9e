"""Detections are matched by class and overlap, and not compared place by place."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import scenes
from trtbuild.accuracy.detection.box_matching import Detections, Thresholds, match

RULE = Thresholds(score=0.25, iou=0.45, limit=100, agnostic=False)
CAT, DOG = (10, 10, 110, 110, 0.9, 0), (200, 10, 300, 110, 0.8, 1)


def tally(*arguments):
    return match(*arguments).tally


def listed(*rows):
    table = np.array(rows, float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5], table[:, :0])


@pytest.mark.parametrize(
    ("actual", "expected", "changes"),
    [
        ([DOG, CAT], [CAT, DOG], (0, 0, 0)),
        ([CAT], [CAT, DOG], (1, 0, 0)),
        ([CAT, DOG], [CAT], (0, 1, 0)),
        ([(*CAT[:5], 1)], [CAT], (1, 1, 0)),
        ([(20, 10, 120, 110, 0.9, 0)], [CAT], (0, 0, 1)),
        ([(*CAT[:4], 0.8, 0)], [CAT], (1, 1, 0)),
        ([CAT], [CAT, (*DOG[:4], 0.255, 1)], (0, 0, 0)),
        ([CAT, CAT], [CAT], (0, 1, 0)),
    ],
    ids="reordered lost gained relabelled moved rescored borderline doubled".split(),
)
def test_lost_gained_and_moved(actual, expected, changes):
    found = tally(listed(*actual), listed(*expected), RULE, 0.01)
    assert (found.lost, found.gained, found.moved) == changes


@given(st.integers(0, 10_000))
def test_rounding_a_head_loses_nothing_and_dropping_its_best_box_does(seed):
    def detections(head):
        kept = scenes.greedy(head)
        return [
            (*scenes.corners_of(head)[i], head[4:, i].max(), head[4:, i].argmax()) for i in kept
        ]

    (head,) = scenes.crowd(1, 30, seed=seed)
    exact, rounded = detections(head), detections(head.astype(np.float16).astype(float))
    found = tally(listed(*rounded), listed(*exact), RULE, 0.01)
    assert (found.lost, found.gained) == (0, 0)
    assert tally(listed(*exact[1:]), listed(*exact), RULE, 1e-6).lost == 1
