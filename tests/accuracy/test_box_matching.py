"""Detections are matched by class and overlap, and not compared place by place."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import graphs, scenes
from support.graphs import ints
from support.judging import cases_of
from trtbuild.accuracy.allowances import MASK_EDGE
from trtbuild.accuracy.detection import detectors
from trtbuild.accuracy.detection.box_matching import Detections, Thresholds, match
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.verdict import check_cases
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria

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


TWO_STAGES = """(float[1, 6, 4] proposals, float[1, 1, 6] objectness, float[1, 1, 64, 64] image)
    => (float[n, 4] boxes, float[n] scores, int64[n] labels, float[n, 1, 4, 4] masks) {
    selected = NonMaxSuppression(proposals, objectness, most, iou)
    kept = Gather<axis = 1>(selected, third)
    labels = Gather<axis = 1>(selected, first)
    all_boxes = Squeeze(proposals, zero)
    all_scores = Squeeze(objectness, two_axes)
    boxes = Gather(all_boxes, kept)
    scores = Gather(all_scores, kept)
    masks = RoiAlign<output_height = 4, output_width = 4>(image, boxes, labels)
}"""


def test_a_two_stage_detector_may_swap_tied_boxes_but_not_their_masks():
    weights = {"most": ints(9), "iou": np.float32([0.5]), "third": np.int64(2), "zero": ints(0)}
    graph = graphs.graph(TWO_STAGES, **weights, first=np.int64(0), two_axes=ints(0, 1))
    corners = np.float32(10 * np.arange(6))[None, :, None] + np.float32([0, 0, 8, 8])
    feed = {"proposals": corners, "objectness": np.float32([[[0.9, 0.9, 0.8, 0.7, 0.6, 0.5]]])}
    (case,) = cases_of(graph, feed | {"image": graphs.normal(1, 1, 64, 64)})
    swapped = {name: values[[1, 0, 2, 3, 4, 5]] for name, values in case.expected.items()}
    limits = Limits(Precision.FP32, Criteria())
    assert not check_cases([case], [swapped], limits).failures
    assert check_cases([case], [swapped | {"masks": case.expected["masks"]}], limits).failures
    assert check_cases([case], [swapped | {"masks": swapped["masks"] * 1.05}], limits).failures


def test_thin_boxes_pair_up_by_their_corners_and_not_by_a_tie_in_scores():
    expected = listed((84.0, 0, 84.02, 320, 0.80012, 0), (84.1, 0, 84.12, 320, 0.80008, 0))
    actual = listed((84.0, 0, 84.02, 320, 0.80008, 0), (84.1, 0, 84.12, 320, 0.80004, 0))
    own = {"extras": np.eye(2)}
    found = tally(replace(actual, **own), replace(expected, **own), RULE, 0.001)
    assert (found.lost, found.gained, found.moved) == (0, 0, 0)


def pasted(lefts, shift=0):
    outputs = scenes.pasted_masks(lefts, shift)
    return detectors._from_separate_outputs(list(outputs), outputs)[0]


@pytest.mark.parametrize(("shift", "moved"), [(0, 0), (1, 10), (2, 10)])
def test_only_a_rounded_corner_may_move_a_mask_by_a_pixel(shift, moved):
    expected = pasted([10.0005, *[10.25] * 9])
    found = match(pasted([9.9995, *[10.25] * 9], shift), expected, RULE, 0.001)
    assert found.tally.moved == moved
    assert (MASK_EDGE in found.allowances) == (shift == 0)
