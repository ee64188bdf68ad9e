"""Blank, constant, masked and far inputs: what they must catch, and what they must not."""

import numpy as np
import pytest

from support import graphs
from support.graphs import ints, normal
from support.judging import judge_case
from support.precisions import BATCHES, Export
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.profiles.points import Point
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria

STANDARDIZED = """(float[1, 64] x) => (float[1, 64] y) {
    m = ReduceMean(x, last) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, last)
    s = Sqrt(v) d = Add(s, eps) y = Div(c, d)
}"""
LOG_POWER = "(float[1, 64] x) => (float[1, 64] y) { q = Mul(x, x) p = Add(q, eps) y = Log(p) }"
GUARDS = {
    "log": "q = Mul(h, h) p = Add(q, eps) y = Log(p)",
    "clipped log": "q = Abs(h) p = Clip(q, eps) y = Log(p)",
    "deviation": "q = Mul(h, h) v = ReduceMean(q, last) s = Sqrt(v) d = Add(s, eps) y = Div(h, d)",
    "rsqrt": "q = Mul(h, h) v = ReduceMean(q, last) d = Add(v, eps) s = Sqrt(d) "
    "r = Reciprocal(s) y = Mul(h, r)",
    "norm": "n = ReduceL2(h, last) d = Max(n, eps) y = Div(h, d)",
}


def edge_case(text, kind, level):
    graph = graphs.graph(text, last=ints(-1), eps=np.float32(1e-8))
    feeds = {"sample": {"x": normal(1, 64)}, kind: {"x": np.full((1, 64), level, np.float32)}}
    cases = [Case(Point(k, 0, {}), feed, Session(graph)(feed)) for k, feed in feeds.items()]
    return analyze_outputs(graph, cases)[1]


def problem(case, y, precision="fp16", **verify):
    return judge_case(case, {"y": y}, Limits(Precision(precision), Criteria(**verify)))[0].problem


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_normalization_may_scale_up_the_rounding_of_a_constant(precision):
    case = edge_case(STANDARDIZED, "constant", 0.7)
    assert not problem(case, np.full((1, 64), -0.85, np.float32), precision)
    assert problem(case, np.full((1, 64), np.nan, np.float32), precision) == "holds NaN"


def test_the_mean_of_a_long_constant_row_may_drift():
    text = """(float[1, 1, 4000] x) => (float[1, 1, 4000] y) {
        y = InstanceNormalization(x, scale, bias)
    }"""
    graph = graphs.graph(text, scale=np.float32([1]), bias=np.float32([0.5]))
    row = np.full((1, 1, 4000), 0.7, np.float32)
    exact = Case(Point("constant", 0, {}), {"x": row}, {"y": np.full_like(row, 0.5)})
    (case,) = analyze_outputs(graph, [exact])
    summed_in_turn = 0.5 + (row - row.cumsum()[-1] / 4000) / np.float32(1e-5) ** 0.5
    assert not problem(case, summed_in_turn, "fp32")
    assert problem(case, np.full_like(row, 0.6), "fp32")


def test_a_changed_epsilon_fails_on_silence():
    case = edge_case(LOG_POWER, "blank", 0)
    assert "off by" in problem(case, np.full((1, 64), np.log(6e-8), np.float32))


def test_only_the_default_limits_hold():
    case = edge_case(LOG_POWER, "blank", 0)
    y = case.expected["y"]
    assert not problem(case, 1.005 * y, tolerance=1e-6, worst_channel=1e-6)
    assert problem(case, 1.05 * y, tolerance=1e-6)
    assert not problem(case, 1.05 * y, tolerance=0.1)


@pytest.mark.parametrize("keys", [{"precision": "int8"}, {"metric": "unread.py:score"}])
def test_a_quantized_result_or_one_with_a_metric_must_only_be_finite(keys):
    case = edge_case(LOG_POWER, "blank", 0)
    assert not problem(case, 3 * case.expected["y"], **keys)
    assert problem(case, np.inf * case.expected["y"], **keys) == "holds infinity"


@pytest.mark.parametrize("guard", GUARDS)
def test_an_epsilon_still_guards_in_fp16(project, guard):
    text = f"(float[batch, 8] x) => (float[batch, 8] y) {{ h = MatMul(x, w) {GUARDS[guard]} }}"
    proto = graphs.model(text, w=np.eye(8, dtype="f4"), last=ints(-1), eps=np.float32(1e-10))
    export = Export.of(project, proto, precision="fp16")
    assert set(export.layers.values()) == {"fp16"}
    assert export.error(x=normal(2, 8) * np.float32([[1], [0]])) < 0.01


def test_far_positions_keep_their_phase_in_fp16(project):
    text = """(float[1, n, 16] x, int64[1, n] position_ids) => (float[1, n, 16] y) {
        p = Cast<to = 1>(position_ids) u = Unsqueeze(p, last) angles = Mul(u, rates)
        c = Cos(angles) turned = Mul(x, c) y = MatMul(turned, w)
    }"""
    rates = np.float32(10000 ** (-np.arange(16) / 16))
    proto = graphs.model(text, last=ints(-1), rates=rates, w=normal(16, 16))
    export = Export.of(project, proto, precision="fp16", profiles=[{"n": [1, 8, 32]}])
    assert (export.report["trials"], set(export.layers.values())) == (0, {"fp16"})
    assert export.error(x=normal(1, 8, 16), position_ids=3000 + np.arange(8)[None]) < 0.01


def test_one_extreme_sample_among_many_does_not_overflow(project):
    x = normal(200, 32)
    x[99] *= 3e4
    np.save(project.folder / "x.npy", x)
    assert Export.of(project, graphs.dense(), precision="fp16", data="x.npy").error(x=x) < 0.01


def test_mixed_rows_fail_with_a_single_sample(project):
    np.save(project.folder / "x.npy", normal(1, 4))
    project.write("faulty.py", "def shift(graph):\n    graph.nodes[0].attrs['axes'] = [0, 1]")
    text = "(float[batch, 4] x) => (float[batch, 4] y) { m = ReduceMax<axes=[1]>(x) y = Sub(x, m) }"
    keys = {"profiles": BATCHES, "data": "x.npy", "passes": {"extra": "faulty.py:shift"}}
    error = project.error("export", project.onnx_recipe(graphs.model(text, 17), **keys), exits=1)
    assert "the passes stage is wrong" in error
