import numpy as np
import pytest

from support import graphs
from support.graphs import ints, normal
from support.judging import cases_of, problems
from support.precisions import Export
from trtbuild.accuracy.tensors.segments import segments_of

PIXELS = np.float32(640)
HEAD = """(float[1, 4, n] box, float[1, 80, n] logit) => (float[?, ?, ?] y) {
    b = Mul(box, pixels)
    [classes] s = Sigmoid(logit)
    %s
}"""
LAYOUTS = {
    "channels first": "y = Concat<axis = 1>(b, s)",
    "channels last": "c = Concat<axis = 1>(s, b) y = Transpose<perm = [0, 2, 1]>(c)",
    "along a dynamic axis": "p = Reshape(b, flat) q = Reshape(s, flat) y = Concat<axis = 2>(p, q)",
}


def detections(count, seed=0):
    logit = normal(1, 80, count, seed=seed) - 9
    logit[:, ::9, ::99] = 2
    return {"box": 0.1 + abs(normal(1, 4, count, seed=seed)) / 2, "logit": logit}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_do_not_drown_in_boxes(layout, precision):
    graph = graphs.graph(HEAD % LAYOUTS[layout], pixels=PIXELS, flat=ints(1, 1, -1))
    case, _ = cases_of(graph, detections(500), detections(200, seed=1))
    y = case.expected["y"]
    assert not problems(case, precision, y=y * np.float32(1.0005))
    found = problems(case, precision, y=np.where(y <= 1, 0.55 * y, y))
    assert "off by 0.45 (relative L2) in its probabilities from Sigmoid `classes`" in found


def test_a_faulty_pass_is_told_which_quantity_it_broke(project):
    project.write(
        "faulty.py",
        """
        def swap(graph):
            next(node for node in graph.nodes if node.op == "Sigmoid").op = "HardSigmoid"
        """,
    )
    proto = graphs.model(HEAD % LAYOUTS["channels first"], pixels=1e4 * PIXELS)
    keys = {"profiles": [{"n": [8, 16, 32]}], "passes": {"extra": "faulty.py:swap"}}
    error = " ".join(project.error("export", project.onnx_recipe(proto, **keys), exits=1).split())
    assert "output `y`" in error
    assert "Sigmoid `classes` at [:, 4:84, :]" in error


def test_columns_of_other_scales_are_judged_apart():
    text = "(float[n, 3] x) => (float[n, 3] y) { y = Mul(x, units) }"
    feeds = [{"x": normal(size, 3, seed=size)} for size in (1, 4, 8)]
    case = cases_of(graphs.graph(text, units=np.float32([300, 0.01, 1])), *feeds)[1]
    assert "at [:, 1]" in problems(case, y=case.expected["y"] * np.float32([1, 1.05, 1]))


def test_one_score_is_judged_against_its_typical_size():
    graph = graphs.graph("(float[n, 1] x) => (float[n, 1] y) { y = Neg(x) }")
    case, _ = cases_of(graph, {"x": np.float32([[1e-3]])}, {"x": normal(16, 1)})
    for right in (0, -3e-3, 2e-3):
        assert not problems(case, y=np.float32([[right]]))
    assert "off by" in problems(case, y=np.float32([[0.05]]))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_tiny_probability_is_no_failure_and_a_tiny_value_is_judged(precision):
    text = "(float[64, 64] x) => (float[64, 64] p, float[64, 64] v) { p = Sigmoid(x) v = Exp(x) }"
    (case,) = cases_of(graphs.graph(text), {"x": normal(64, 64, scale=0.3) - 16})
    p, v = case.expected.values()
    assert not problems(case, precision, p=2 * p)
    assert not problems(case, precision, p=0 * p)
    assert "p is off" in problems(case, precision, p=p + 0.1)
    assert "v is off" in problems(case, precision, v=2 * v)


def test_a_probability_is_seen_inside_branches():
    text = """(float[64] x, bool c) => (float[64] p) {
        p = If(c) <then_branch = a () => (float[64] q) { q = Sigmoid(x) },
                   else_branch = b () => (float[64] r) { r = %s(x) }>
    }"""
    for other in ("Sigmoid", "Exp"):
        (segment,) = segments_of(graphs.graph(text % other).outputs[0])
        assert segment.is_probability == (other == "Sigmoid")


def test_the_tail_of_a_softmax_is_no_failure_and_a_flat_one_is_judged():
    graph = graphs.graph("(float[16, 5000] x) => (float[16, 5000] y) { y = Softmax(x) }")
    peaked = normal(16, 5000)
    peaked[:, 0] = 17
    sharp, flat = cases_of(graph, {"x": peaked}, {"x": normal(16, 5000, scale=0.1)})
    y = sharp.expected["y"]
    assert not problems(sharp, y=np.where(y < 0.5, 0, y))
    assert "off by" in problems(flat, y=flat.expected["y"][:, ::-1])


def test_the_references_own_noise_is_allowed():
    text = """(float[256] x) => (float[256] y) {
        a = Mul(x, three) b = Div(a, three) y = Sub(b, x)
    }"""
    (case,) = cases_of(graphs.graph(text, three=np.float32(3.3)), {"x": normal(256)})
    assert case.expected["y"].any()
    assert not problems(case, "fp32", y=np.zeros(256, np.float32))
    assert "off by" in problems(case, "fp32", y=np.full(256, 1e-5, np.float32))


def test_a_few_scores_do_not_drown_in_their_coordinates():
    text = """(float[1, 10] places, float[1, 2] x) => (float[1, 12] y) {
        scores = Sigmoid(x) y = Concat<axis = 1>(places, scores)
    }"""
    (case,) = cases_of(graphs.graph(text), {"places": 500 + normal(1, 10), "x": normal(1, 2)})
    assert "probabilities" in problems(case, y=case.expected["y"] * np.float32([1] * 11 + [0.8]))


def test_an_exact_result_passes_where_one_segment_is_all_masked():
    text = """(float[4, 16] x) => (float[4, 32] y) {
        hidden = Min(x, fill) scores = Sigmoid(x) y = Concat<axis = 1>(hidden, scores)
    }"""
    (case,) = cases_of(graphs.graph(text, fill=np.float32(-1e9)), {"x": normal(4, 16)})
    assert not problems(case, "fp32", **case.expected)


def test_logits_beside_a_mask_value_drive_the_search(project):
    text = """(float[batch, 32] x, bool[batch, 16] allowed) => (float[batch, 16] y) {
        centred = Sub(x, mean) logits = MatMul(centred, w) y = Where(allowed, logits, fill)
    }"""
    constants = {"mean": np.float32(1000), "w": normal(32, 16) / 6, "fill": np.float32(-1e9)}
    feed = {"x": 1000 + normal(64, 32), "allowed": normal(64, 16, seed=1) > -0.5}
    np.savez(project.folder / "d.npz", **feed)
    export = Export.of(project, graphs.model(text, **constants), data="d.npz", precision="fp16")
    assert export.error(**feed | {"allowed": np.ones((64, 16), bool)}) < 0.01


def test_a_rare_class_drives_the_search(project):
    text = """(float[batch, 64, 64] x) => (bool[batch, 64, 64] y) {
        centred = Sub(x, mean) y = Greater(centred, limit)
    }"""
    proto = graphs.model(text, mean=np.float32(1000), limit=np.float32(0.3))
    np.save(project.folder / "d.npy", 1000 + normal(32, 64, 64, scale=0.1))
    assert Export.of(project, proto, data="d.npy", precision="fp16").report["keep"]


@pytest.mark.parametrize("seed", range(4))
def test_one_score_stays_in_fp16(project, seed):
    text = """(float[batch, 64] x) => (float[batch, 1] y) {
        a = MatMul(x, v) b = Relu(a) y = MatMul(b, w)
    }"""
    proto = graphs.model(text, v=normal(64, 64, seed=seed) / 8, w=normal(64, 1, seed=seed + 9) / 8)
    np.save(project.folder / "d.npy", normal(200, 64, seed=seed + 20))
    assert Export.of(project, proto, data="d.npy", precision="fp16").report["trials"] == 0
