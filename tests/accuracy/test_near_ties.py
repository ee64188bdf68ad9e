from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import graphs
from support.graphs import ints, normal
from support.judging import cases_of, problems
from support.precisions import Export
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.profiles.points import Point

SCORES = np.float32([[5, 4.999, 1, 0], [0, 1, 4, 5]])
BEST_ROWS = """(float[2, 200] scores, float[2, 200, 4] boxes) => (float[2, 20, 5] y) {
    best, order = TopK(scores, k)
    column = Unsqueeze(order, last)
    picked = GatherND<batch_dims = 1>(boxes, column)
    score = Unsqueeze(best, last)
    y = Concat<axis = -1>(picked, score)
}"""
SUPPRESSION = """(float[1, 1, 60] scores, float[1, 60, 4] boxes) => (float[?, 4] y) {
    kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
    index = Gather<axis = 1>(kept, two)
    all = Squeeze(boxes)
    y = Gather(all, index)
}"""


def best_rows():
    return graphs.graph(BEST_ROWS, k=ints(20), last=ints(-1))


def suppression():
    constants = {"overlap": np.float32([0.3]), "least": np.float32([0.2]), "two": np.int64(2)}
    return graphs.graph(SUPPRESSION, most=ints(60), **constants)


def detections(seed=0):
    return {"scores": normal(2, 200, seed=seed), "boxes": normal(2, 200, 4, seed=seed + 1)}


def rounded_otherwise(graph, feed, by=2e-3):
    noise = np.random.default_rng(9).uniform(-by, by, feed["scores"].shape)
    return Session(graph)(feed | {"scores": feed["scores"] + noise * feed["scores"].std()})


def test_either_index_of_a_near_tie_is_right():
    text = """(float[2, 4] x) => (int64[2] best, int64[2, 2] two) {
        best = ArgMax<axis = 1, keepdims = 0>(x)
        values, two = TopK(x, k)
    }"""
    (case,) = cases_of(graphs.graph(text, k=ints(2)), {"x": SCORES})
    assert not problems(case, best=ints(1, 3), two=ints([1, 0], [3, 2]))
    for wrong in ([0, 2], [2, 3], [-1, 3], [4, 3]):
        assert "best differs" in problems(case, best=ints(*wrong))
    assert "two differs" in problems(case, two=ints([0, 0], [3, 2]))


def test_a_mask_value_does_not_make_every_score_tie():
    graph = graphs.graph("(float[1, 4] x) => (int64[1, 1] y) { y = ArgMax<axis = 1>(x) }")
    (case,) = cases_of(graph, {"x": np.float32([[5.5, 3, -1e9, 0]])})
    assert "differs" in problems(case, y=ints([1]))


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 999))
def test_rows_may_change_places_at_near_ties(seed):
    graph, feed = best_rows(), detections(seed)
    (case,) = cases_of(graph, feed)
    assert not problems(case, **rounded_otherwise(graph, feed))


@pytest.mark.parametrize("batch", [1, 2])
def test_descriptors_with_their_channels_first_follow_their_points(batch):
    text = """(float[n, 200] scores, float[n, 200, 4] boxes)
        => (float[n, 20] best, float[n, 4, 20] descriptors) {
        best, order = TopK(scores, k)
        column = Unsqueeze(order, last)
        picked = GatherND<batch_dims = 1>(boxes, column)
        descriptors = Transpose<perm = [0, 2, 1]>(picked)
    }"""
    graph = graphs.graph(text, k=ints(20), last=ints(-1))
    feed = {name: each[:batch] for name, each in detections().items()}
    feed["scores"][:, :2] = [9, 8.9999]
    (case,) = cases_of(graph, feed)
    best, descriptors = case.expected["best"], case.expected["descriptors"]
    tied, apart = [1, 0, *range(2, 20)], [0, 2, 1, *range(3, 20)]
    assert not problems(case, best=best[:, tied], descriptors=descriptors[..., tied])
    assert "descriptors" in problems(case, descriptors=descriptors[..., apart])
    assert "descriptors" in problems(case, descriptors=descriptors[:, ::-1])


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 999))
def test_suppression_may_go_either_way_at_near_ties(seed):
    rng, graph = np.random.default_rng(seed), suppression()
    boxes = np.concatenate([rng.uniform(0, 100, (1, 60, 2)), rng.uniform(10, 30, (1, 60, 2))], 2)
    feed = {"scores": rng.random((1, 1, 60), np.float32), "boxes": boxes.astype(np.float32)}
    (case,) = cases_of(graph, feed)
    assert not problems(case, **rounded_otherwise(graph, feed))
    y = case.expected["y"]
    for wrong in (y[::2], y[:, ::-1], y * np.float32([1, 1, 1.2, 1.2]), np.vstack([y[:-1], y[:1]])):
        assert problems(case, y=wrong)


@pytest.mark.parametrize(
    "damage",
    [
        lambda y: y[:, ::-1],
        lambda y: y[::-1],
        lambda y: np.concatenate([np.roll(y[..., :4], 1, 1), y[..., 4:]], 2),
        lambda y: y * np.float32([1, 1, 1, 1, 1.03]),
        lambda y: y * np.float32([1.05, 1, 1, 1, 1]),
        lambda y: y[:, [0, *range(19)]],
        lambda y: y[:, 1:],
    ],
)
def test_wrong_rows_fail_among_ties(damage):
    graph, feed = best_rows(), detections()
    (case,) = cases_of(graph, feed)
    assert problems(case, y=damage(rounded_otherwise(graph, feed, by=4e-3)["y"]))


def test_any_rows_are_right_where_all_scores_tie():
    graph, feed = best_rows(), detections() | {"scores": np.full((2, 200), 0.3, np.float32)}
    (case,) = cases_of(graph, feed)
    y = Session(graph)(feed | {"boxes": feed["boxes"][:, ::-1]})["y"]
    assert not problems(case, y=y)
    assert problems(case, y=y + np.float32([0, 0, 0, 0, 0.1]))


def test_small_scores_that_keep_their_last_axis_may_tie():
    text = """(float[1, 30, 1] scores, float[1, 30, 4] boxes) => (float[1, 3, 4] y) {
        best, order = TopK<axis = 1>(scores, k)
        y = GatherND<batch_dims = 1>(boxes, order)
    }"""
    scores = np.linspace(0.0060, 0.0050, 30, dtype=np.float32).reshape(1, 30, 1)
    feed = {"scores": scores, "boxes": normal(1, 30, 4)}
    (case,) = cases_of(graphs.graph(text, k=ints(3)), feed)
    assert not problems(case, y=feed["boxes"][:, [1, 0, 2]])
    assert problems(case, y=feed["boxes"][:, [0, 1, 29]])


def test_on_a_blank_input_the_picked_rows_need_only_be_finite():
    graph, feed = best_rows(), {name: 0 * each for name, each in detections().items()}
    blank = Case(Point("blank", 0, {}), feed, Session(graph)(feed))
    _, case = analyze_outputs(
        graph, [*(replace(c, facts=None) for c in cases_of(graph, detections())), blank]
    )
    assert not problems(case, y=case.expected["y"] + 1)
    assert "NaN" in problems(case, y=case.expected["y"] + np.nan)


def test_a_wrong_graph_does_not_excuse_itself():
    (case,) = cases_of(best_rows(), feed := detections())
    wrong = graphs.graph(BEST_ROWS.replace("TopK", "TopK<largest = 0>"), k=ints(20), last=ints(-1))
    (case,) = analyze_outputs(wrong, [replace(case, facts=None)])
    assert problems(case, **Session(wrong)(feed))


@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("bool", "y = Greater(scores, limit)"),
        ("float", "m = Less(limit, scores) y = Cast<to = 1>(m)"),
        ("float", "m = Greater(scores, limit) y = Where(m, scores, zero)"),
        ("int32", "wide = Mul(scores, limit) r = Round(wide) y = Cast<to = 6>(r)"),
    ],
)
def test_a_score_at_a_threshold_may_fall_on_either_side(dtype, nodes):
    text = f"(float[200, 200] scores) => ({dtype}[200, 200] y) {{ {nodes} }}"
    graph = graphs.graph(text, limit=np.float32(1.5), zero=np.float32(0))
    (case,) = cases_of(graph, feed := {"scores": normal(200, 200)})
    result = rounded_otherwise(graph, feed, by=8e-3)
    assert not np.array_equal(result["y"], case.expected["y"])
    assert not problems(case, **result)
    assert problems(case, **rounded_otherwise(graph, feed, by=0.2))


def test_values_that_a_threshold_selects_must_still_meet_the_tolerance():
    text = "(float[200, 200] x) => (float[200, 200] y) { m = Greater(x, k) y = Where(m, x, zero) }"
    graph = graphs.graph(text, k=np.float32(1.5), zero=np.float32(0))
    (case,) = cases_of(graph, {"x": normal(200, 200)})
    assert not problems(case, y=case.expected["y"] * 1.005)
    assert "relative L2" in problems(case, y=case.expected["y"] * 1.02)


def test_an_offset_after_a_threshold_hides_no_error():
    text = """(float[200, 200] x) => (float[200, 200] y) {
        m = Greater(x, zero) kept = Where(m, x, zero) y = Sub(kept, offset)
    }"""
    graph = graphs.graph(text, offset=np.float32(100), zero=np.float32(0))
    (case,) = cases_of(graph, {"x": normal(200, 200)})
    assert "spread" in problems(case, y=case.expected["y"] + normal(200, 200, seed=1, scale=0.2))


def test_a_mask_that_equals_its_threshold_is_no_tie():
    text = "(float[64] x) => (bool[64] y) { r = Relu(x) y = Greater(r, zero) }"
    (case,) = cases_of(graphs.graph(text, zero=np.float32(0)), {"x": normal(64)})
    assert "differs" in problems(case, y=np.ones(64, bool))


def test_a_model_that_ends_in_top_k_stays_in_fp16(project):
    text = """(float[batch, 400, 32] x) => (float[batch, 100, 4] picked, float[batch, 100] best) {
        logits = MatMul(x, w)
        scores = Sigmoid(logits)
        boxes = MatMul(x, v)
        best, order = TopK(scores, k)
        column = Unsqueeze(order, last)
        picked = GatherND<batch_dims = 1>(boxes, column)
    }"""
    proto = graphs.model(text, w=normal(32) / 6, v=normal(32, 4), k=ints(100), last=ints(-1))
    export = Export.of(project, proto, precision="fp16")
    assert (export.report["trials"], set(export.layers.values())) == (0, {"fp16"})


QUERIES = """(float[2, 200] scores, float[2, 200, 4] boxes)
    => (float[2, 20, 4] y, float[2, 2, 20, 4] layers) {
    best, order = TopK(scores, k)
    column = Unsqueeze(order, last)
    picked = GatherND<batch_dims = 1>(boxes, column)
    mean = ReduceMean(picked, one)
    context = Mul(mean, little)
    mixed = Add(picked, context)
    y = MatMul(mixed, w)
    first = Unsqueeze(picked, one)
    second = Unsqueeze(y, one)
    layers = Concat<axis = 1>(first, second)
}"""


def queries(scale=1):
    constants = {"w": scale * normal(4, 4), "little": np.float32(0.01)}
    return graphs.graph(QUERIES, k=ints(20), last=ints(-1), one=ints(1), **constants)


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 999))
def test_queries_may_change_places_at_near_ties(seed):
    graph, feed = queries(), detections(seed)
    (case,) = cases_of(graph, feed)
    outputs = rounded_otherwise(graph, feed)
    assert not problems(case, **outputs)
    assert problems(case, y=outputs["y"][:, ::-1], layers=outputs["layers"][:, :, ::-1])
    assert problems(case, y=outputs["y"], layers=outputs["layers"][:, ::-1])


def test_a_wrong_decoder_is_not_judged_by_its_own_queries():
    feed, wrong = detections(), queries(scale=1.05)
    (case,) = analyze_outputs(wrong, [Case(Point("opt", 0, {}), feed, Session(queries())(feed))])
    assert problems(case, **rounded_otherwise(wrong, feed))
