"""The engine check repeats its calls, and judges the result that differs most."""

import itertools

import numpy as np
import pytest

from trtbuild.engine.worker.replays import extremes

RIGHT = {"y": np.float32([1, 2, np.nan, -np.inf]), "ids": np.int64([3])}


def calls(*others):
    return itertools.chain([RIGHT] * 30, others, itertools.repeat(RIGHT)).__next__


def test_a_steady_plan_gives_one_result():
    assert len(extremes(calls({name: each.copy() for name, each in RIGHT.items()}), 60)) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"y": np.float32([1, 3, np.nan, -np.inf])},
        {"y": np.float32([np.nan, 2, np.nan, -np.inf])},
        {"y": np.float32([1, 2, np.nan, 0])},
        {"ids": np.int64([4])},
        {"ids": np.int64([3, 3])},
    ],
)
def test_one_wrong_call_is_found_among_rounding(change):
    rounded, wrong = RIGHT | {"y": RIGHT["y"] * np.float32(1.001)}, RIGHT | change
    first, furthest = extremes(calls(rounded, wrong, rounded), 60)
    assert first is RIGHT and furthest is wrong


def test_it_stops_when_the_time_is_up():
    assert len(extremes(iter([RIGHT]).__next__, -1)) == 1
