"""Each allowance lets a right result pass, and the check says that it did."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from support import graphs, scenes
from support.graphs import normal
from support.judging import SAMPLE, cases_of, judge, judge_case
from support.project import REPOSITORY
from trtbuild.accuracy import allowances
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.detection import detectors
from trtbuild.accuracy.detection.box_matching import Thresholds
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import check_cases
from trtbuild.profiles.points import Point
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria, OutputUse
from trtbuild.recipe.schema.processing import BOXES, CLASSES, COUNT, SCORES, Nms

NAMES = [each.name for each in vars(allowances).values() if isinstance(each, allowances.Allowance)]
FP16 = Limits(Precision.FP16, Criteria())
DETECTING = Criteria(task=OutputUse(Nms(format="yolov8", score=0.25, iou=0.45, limit=300)))
DECODING = Limits(Precision.FP16, Criteria(task=OutputUse(chooses_tokens=True)))


def judged(nodes, dtype, change, *feeds, **constants):
    graph = graphs.graph(f"(float[n, 64] x) => ({dtype}[n, 64] y) {{ {nodes} }}", **constants)
    case = cases_of(graph, *({"x": each} for each in feeds))[0]
    return judge_case(case, {"y": change(case.expected["y"].copy())}, FP16)[0]


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def detections(count=100):
    """Separate boxes of 40 pixels, of which the last four have a rare class."""
    corners = np.arange(count)[:, None] * np.float32([100, 0, 100, 0]) % 1000
    rows = np.arange(count)[:, None] // 10 * np.float32([0, 100, 0, 100])
    return {
        COUNT: np.int32([[count]]),
        BOXES: (corners + rows + np.float32([0, 0, 40, 40]))[None],
        SCORES: np.linspace(0.9, 0.5, count, dtype=np.float32)[None],
        CLASSES: np.int32(np.arange(count) >= count - 4)[None],
    }


def matched(precision="fp16", expected=None, **changes):
    expected = expected or detections()
    case = Case(SAMPLE, {}, expected)
    return check_cases([case], [expected | changes], Limits(Precision(precision), DETECTING))


def shifted(rows, pixels):
    boxes = detections()[BOXES]
    return {BOXES: changed(boxes, (0, rows), boxes[0, rows] + np.float32([pixels, 0, pixels, 0]))}


def at_the_threshold():
    expected = detections()
    expected[SCORES][0, -1] = 0.252
    fewer = {name: changed(expected[name], (0, -1), 0) for name in (BOXES, SCORES, CLASSES)}
    return matched(expected=expected, **fewer, **{COUNT: np.int32([[99]])})


def with_a_rounded_corner():
    expected, actual = (scenes.pasted_masks([left, *[10.25] * 9]) for left in (10.0005, 9.9995))
    graph = graphs.graph("(float[1] x) => (float[1] y) { y = Neg(x) }")
    (case,) = analyze_outputs(graph, [Case(SAMPLE, {}, expected)])
    read = partial(detectors._from_separate_outputs, list(expected))
    rule = Thresholds(score=0.25, iou=0.45, limit=100, agnostic=False)
    case.facts.model.detector = detectors.Detector(list(expected), read, rule, True, True)
    return check_cases([case], [actual], Limits(Precision.FP32, Criteria()))


X, LABELS = normal(64, 64), changed(np.zeros((100, 100), np.int64), np.s_[0, :40], 1)
TIED = changed(X, np.s_[0, :2], [4, 3.999])
EXAMPLES = {
    "rounding noise": lambda: judged(
        "a = Mul(x, k) b = Div(a, k) y = Sub(b, x)", "float", np.zeros_like, X, k=np.float32(3.3)
    ),
    "quiet output": lambda: judged("y = Neg(x)", "float", lambda y: y + 2e-4, X / 1000, X),
    "small probability": lambda: judged("y = Sigmoid(x)", "float", lambda y: 2 * y, X - 16),
    "one slice": lambda: judge("y", changed(X, 0, X[0] * 1.02), X, FP16),
    "row offset": lambda: judge("logits", X + 0.1, X, DECODING),
    "near tie": lambda: judged(
        "y = Sign(x)", "float", lambda y: changed(y, 0, -y[0]), changed(X, 0, X[0] / 1e4)
    ),
    "top-1 tie": lambda: judge("logits", changed(TIED, (0, 1), 4.001), TIED, DECODING),
    "stray integers": lambda: judge("y", changed(LABELS, np.s_[0, :2], 0), LABELS, FP16),
    "rounded numbers": lambda: judged(
        "m = Mul(x, k) y = Cast<to = 6>(m)", "int32", lambda y: y + 9, X, k=np.float32(8000)
    ),
    "finite only": lambda: judge_case(
        Case(Point("blank", 0, {}), {}, {"y": X}), {"y": -X}, Limits(Precision.INT8, Criteria())
    )[0],
    "score threshold": lambda: passing(at_the_threshold()),
    "box corner": lambda: passing(matched(**shifted(slice(None), 1))),
    "moved boxes": lambda: passing(matched(**shifted(slice(5), 8))),
    "mask edge": lambda: passing(with_a_rounded_corner()),
}


def passing(verdict):
    assert not verdict.failures
    return verdict.checks[0].outputs[0]


@pytest.mark.parametrize("name", NAMES)
def test_an_allowance_is_needed_and_recorded(name):
    check = EXAMPLES[name]()
    assert check.problem is None and name in check.allowances
    assert check.raw_error is not None


@pytest.mark.parametrize("name", ["rounding noise", "small probability", "near tie", "row offset"])
def test_the_raw_error_is_kept_beside_the_allowed_one(name):
    check = EXAMPLES[name]()
    assert check.error <= check.tolerance < check.raw_error


@pytest.mark.parametrize("ending", ["Identity", "Relu", "Softmax"])
def test_rounding_noise_does_not_excuse_an_output_that_it_drowns(ending):
    """Each of the twelve steps multiplies a change in its input by about 8."""
    steps = " ".join(f"p{n} = MatMul(s{n}, w) s{n + 1} = Sin(p{n})" for n in range(12))
    nodes, weight = f"s0 = Identity(x) {steps} y = {ending}(s12)", normal(64, 64, scale=1.4)
    check = judged(nodes, "float", lambda y: y[::-1], X, w=weight)
    assert "the model amplifies rounding" in check.problem and not check.allowances


@pytest.mark.parametrize("kind", ["sample", "range ends"])
def test_logits_are_judged_without_their_row_offset_on_every_case(kind):
    def problem(actual, expected):
        case = Case(Point(kind, 0, {}), {}, {"logits": expected})
        return judge_case(case, {"logits": actual}, DECODING)[0].problem

    assert problem(X + 0.1, X) is None
    assert "is off by" in problem(1.05 * X - 100, X - 100)


def test_a_plain_result_uses_none():
    assert judge("y", X.astype(np.float16), X, FP16).allowances == ()


def test_the_docs_list_the_same_allowances():
    page = (REPOSITORY / "docs" / "verification.md").read_text(encoding="utf-8")
    table = page.partition("## Allowances")[2].partition("\n## ")[0]
    assert re.findall(r"(?m)^\| `([^`]+)`", table) == NAMES


@pytest.mark.parametrize(
    ("precision", "changes", "words"),
    [
        ("fp32", shifted(slice(5), 8), "5 moved, and 0.1% may move"),
        ("fp16", shifted(slice(11), 8), "11 moved, and 10.0% may move"),
        ("fp16", shifted(slice(96, None), 8), "4 of the 4 detections of class 1"),
        ("fp16", {SCORES: changed(detections()[SCORES], np.s_[0, 90:], 0.3)}, "10 lost"),
        ("fp16", {BOXES: detections()[BOXES][:, :99]}, "has shape [1, 99, 4]"),
    ],
)
def test_a_few_boxes_cannot_be_wrong_by_any_amount(precision, changes, words):
    assert words in str(matched(precision, **changes).failures[0])


def test_a_wrong_shape_fails_where_values_need_only_be_finite():
    case = Case(Point("blank", 0, {}), {}, {"y": np.ones((2, 10), np.float32)})
    (check,) = judge_case(case, {"y": np.zeros(7, np.float32)}, Limits(Precision.INT8, Criteria()))
    assert check.problem == "has shape [7], not [2, 10]"


@pytest.mark.parametrize(
    ("name", "precision", "gap", "passes"),
    [
        ("logits", "int8", 0.3, False),
        ("logits", "int4", 0.3, False),
        ("logits", "int8", 0.001, True),
        ("embedding", "int8", 0.3, True),
    ],
)
def test_a_quantized_classifier_keeps_its_top_1(name, precision, gap, passes):
    scores = changed(X, np.s_[:, :2], [5, 5 - gap])
    case = replace(Case(SAMPLE), expected={name: scores})
    actual = changed(scores, np.s_[:6, 1], 5.001)
    verdict = check_cases([case], [{name: actual}], Limits(Precision(precision), Criteria()))
    assert (not verdict.failures) == passes
