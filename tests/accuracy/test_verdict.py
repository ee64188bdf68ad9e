import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graphs import normal
from trtbuild.accuracy.cases import Case, Ranking
from trtbuild.accuracy.check import Mismatch, compare, compare_together
from trtbuild.accuracy.verdict import Limits, judge
from trtbuild.errors import RecipeError
from trtbuild.profiles.points import Point
from trtbuild.recipe.accuracy import Verify

BOXES = np.abs(normal(2, 6, 8, 8)) * np.float32([640] * 4 + [1] * 2).reshape(6, 1, 1)


def problem(actual, expected, precision="fp16", ranking=None, **verify):
    limits = Limits(precision, Verify(**verify))
    return judge("y", np.asarray(actual), np.asarray(expected), limits, ranking).problem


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
        (changed(BOXES, np.s_[:, 5], 0), "has lost channel 5 of axis 1"),
    ],
)
def test_faults_fail_under_any_tolerance(precision, actual, words):
    assert words in problem(actual, BOXES, precision)
    assert words in problem(actual, BOXES, precision, tolerance=10)


def test_an_erased_channel_shows_through_the_noise_of_the_others():
    noisy = BOXES * (1 + normal(*BOXES.shape, seed=1, scale=0.05))
    assert problem(noisy, BOXES, "int8") is None
    assert "lost channel 4" in problem(changed(noisy, np.s_[:, 4], 0), BOXES, "int8")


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


def test_either_index_of_a_near_tie_is_right():
    ranking = Ranking(np.float32([[5, 4.999, 1, 0], [0, 1, 4, 5]]), axis=-1)
    assert problem([1, 3], [0, 3], ranking=ranking) is None
    assert problem([[1, 0], [3, 2]], [[0, 1], [3, 2]], ranking=ranking) is None
    for wrong in ([0, 2], [2, 3], [-1, 3], [4, 3]):
        assert "differs" in problem(wrong, [0, 3], ranking=ranking)
    assert "differs" in problem([[0, 0], [3, 2]], [[0, 1], [3, 2]], ranking=ranking)


def test_an_outputs_own_limits_override_the_general_ones():
    x = normal(4, 16)
    assert problem(x * 1.05, x, tolerance=0.1) is None
    assert "off by 0.05" in problem(x * 1.05, x, tolerance=0.1, outputs={"y": {"tolerance": 0.01}})


def test_cosine_is_the_mean_over_vectors():
    expected, actual = np.float32([[100, 0], [1, 0]]), np.float32([[100, 0], [1, 0.4]])
    assert problem(actual, expected, cosine=0.96) is None
    assert "cosine of 0.964" in problem(actual, expected, cosine=0.97)


def test_the_worst_channel_is_named():
    actual = changed(BOXES, np.s_[:, 4], BOXES[:, 4] * 1.2)
    assert problem(actual, BOXES) is None
    assert "off by 0.2 in channel 4" in problem(actual, BOXES, worst_channel=0.1)
    assert problem(actual, BOXES, worst_channel=0.1, axis=-1) is None
    with pytest.raises(RecipeError, match="no axis 4"):
        problem(actual, BOXES, worst_channel=0.1, axis=4)


@pytest.mark.parametrize(
    ("k", "agreement", "passes"), [(1, 0.9, True), (1, 0.91, False), (2, 1, True)]
)
def test_top_k_is_judged_over_all_samples(k, agreement, passes):
    limits = Limits("int8", Verify(top_k={"k": k, "agreement": agreement}))
    cases = [Case(Point("sample", 0, {}), {}, {"y": np.float32([[9, 8.9, 1]])})] * 10
    results = [np.float32([[8.9, 9, 1]])] + [np.float32([[9, 8.8, 1]])] * 9
    checks = [compare("engine", cases[0], {"y": result}, limits) for result in results]
    if passes:
        compare_together("engine", cases, checks, limits)
    else:
        with pytest.raises(Mismatch, match="top 1 for 9 of 10 rows"):
            compare_together("engine", cases, checks, limits)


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
