import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graphs import normal
from support.judging import judge
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.verdict import Mismatch, check_cases
from trtbuild.errors import RecipeError
from trtbuild.profiles.points import Point
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria

BOXES = np.abs(normal(2, 6, 8, 8)) * np.float32([640] * 4 + [1] * 2).reshape(6, 1, 1)


def problem(actual, expected, precision="fp16", **verify):
    limits = Limits(Precision(precision), Criteria(**verify))
    return judge("y", np.asarray(actual), np.asarray(expected), limits).problem


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (changed(BOXES, (0, 5, 0, 0), np.nan), "holds NaN"),
        (changed(BOXES, (0, 5, 0, 0), np.inf), "holds infinity"),
        (BOXES[:1], "has shape [1, 6, 8, 8], not [2, 6, 8, 8]"),
        (BOXES[None], "has shape"),
        (BOXES * 0, "is all zeros"),
    ],
)
def test_faults_fail_under_any_tolerance(precision, actual, words):
    assert words in problem(actual, BOXES, precision)
    assert words in problem(actual, BOXES, precision, tolerance=10)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
def test_a_lost_channel_fails_under_any_tolerance(precision):
    actual = changed(BOXES, np.s_[:, 5], 0)
    assert "in its values at [:, 4:6, :, :]" in problem(actual, BOXES, precision)
    assert problem(actual, BOXES, precision, tolerance=10) == "has lost channel 5 of axis 1"


def test_an_erased_channel_shows_through_the_noise_of_the_others():
    noisy = BOXES * (1 + normal(*BOXES.shape, seed=1, scale=0.05))
    assert problem(noisy, BOXES, "int8") is None
    assert "lost channel 4" in problem(changed(noisy, np.s_[:, 4], 0), BOXES, "int8", tolerance=1)


@given(st.lists(st.integers(1, 9), max_size=4), st.integers(0, 99), st.integers(-3, 3))
def test_rounding_to_fp16_passes(shape, seed, exponent):
    expected = np.asarray(normal(*shape, seed=seed, scale=10.0**exponent))
    assert problem(expected.astype(np.float16), expected) is None


def test_an_infinity_is_right_where_the_reference_has_it():
    masked = np.float32([1, -np.inf])
    assert problem(masked, masked) is None
    assert problem([1.0, -3e4], masked) == "has lost an infinity"


def test_empty_and_zero_outputs():
    assert problem(np.zeros((0, 4)), np.zeros((0, 4)), cosine=0.9, worst_channel=0.1) is None
    assert problem(np.zeros(3), np.zeros(3), cosine=0.9, worst_channel=0.1) is None
    assert "off by" in problem(np.ones(3), np.zeros(3))


def test_integers_count_only_when_equal():
    indices = np.arange(1000, 1010)
    assert problem(indices.astype(np.int32), indices) is None
    assert "differs in 10.0%" in problem(changed(indices, 0, 1001), indices)
    assert problem(np.zeros(999, bool), changed(np.zeros(999, bool), 3, True)) == "is all zeros"


def test_an_outputs_own_limits_override_the_general_ones():
    x = normal(4, 16)
    assert problem(x * 1.05, x, tolerance=0.1) is None
    assert "off by 0.05" in problem(x * 1.05, x, tolerance=0.1, outputs={"y": {"tolerance": 0.01}})


def test_cosine_is_the_mean_over_vectors():
    expected, actual = np.float32([[100, 0], [1, 0]]), np.float32([[100, 0], [1, 0.4]])
    assert problem(actual, expected, cosine=0.96) is None
    assert "cosine of 0.964" in problem(actual, expected, cosine=0.97)


def test_the_worst_channel_is_named():
    actual, loose = changed(BOXES, np.s_[:, 4], BOXES[:, 4] * 1.2), {"tolerance": 0.2}
    assert problem(actual, BOXES, **loose) is None
    assert "off by 0.2 in channel 4" in problem(actual, BOXES, worst_channel=0.1, **loose)
    assert problem(actual, BOXES, worst_channel=0.1, axis=-1, **loose) is None
    with pytest.raises(RecipeError, match="no axis 4"):
        problem(actual, BOXES, worst_channel=0.1, axis=4)


@given(st.integers(0, 2), st.integers(0, 63))
def test_one_wrong_slice_does_not_drown(axis, index):
    expected = normal(64, 64, 64)
    place = (*[slice(None)] * axis, index)
    actual = changed(expected, place, expected[place] * 1.06)
    assert f"at index {index} of axis {axis}" in problem(actual, expected)


@pytest.mark.parametrize("fill", [-1e3, -1e4, -1e9, np.finfo(np.float32).min, -np.inf, 1e6])
def test_values_are_judged_apart_from_mask_values(fill):
    logits, allowed = normal(4, 16), normal(4, 16, seed=1) > 0
    expected = np.where(allowed, logits, np.float32(fill))
    assert problem(np.where(allowed, logits * 1.005, expected), expected) is None
    wrong = np.where(allowed, logits * 1.05, expected)
    assert "off by 0.05 (relative L2) in its values outside the masked positions" in problem(
        wrong, expected
    )
    assert problem(np.where(allowed, logits, -5), expected)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_a_rare_class_is_judged_by_itself(dtype):
    expected = changed(np.zeros((100, 100), dtype), np.s_[0, :40], 1)
    assert problem(changed(expected, np.s_[0, :2], 0), expected) is None
    for wrong in (changed(expected, np.s_[0, :10], 0), changed(expected, np.s_[1, :10], 1)):
        assert "wrong in 10 elements, and the reference has 40" in problem(wrong, expected)


@pytest.mark.parametrize(
    ("k", "agreement", "passes"), [(1, 0.9, True), (1, 0.91, False), (2, 1, True)]
)
def test_top_k_is_judged_over_all_samples(k, agreement, passes):
    limits = Limits(Precision.INT8, Criteria(top_k={"k": k, "agreement": agreement}))
    cases = [Case(Point("sample", 0, {}), {}, {"y": np.float32([[9, 8.9, 1]])})] * 10
    results = [np.float32([[8.9, 9, 1]])] + [np.float32([[9, 8.8, 1]])] * 9
    verdict = check_cases(cases, [{"y": result} for result in results], limits)
    if passes:
        verdict.require_passed("engine")
    else:
        with pytest.raises(Mismatch, match="top 1 for 9 of 10 rows"):
            verdict.require_passed("engine")


def test_a_users_metric_replaces_the_relative_error(project):
    project.write(
        "metrics.py",
        """
        def unordered(actual, expected):
            return abs(sorted(actual) - expected).max()
        def broken(actual, expected):
            return actual.iou
        def undefined(actual, expected):
            return float("nan")
        """,
    )
    expected = np.float32([1, 2, 3])
    assert problem([3.0, 1, 2], expected, metric="metrics.py:unordered") is None
    assert "scores 1 by your" in problem([4.0, 1, 2], expected, metric="metrics.py:unordered")
    assert "scores nan" in problem(expected, expected, metric="metrics.py:undefined")
    with pytest.raises(RecipeError, match=r"metrics\.py:4"):
        problem(expected, expected, metric="metrics.py:broken")
