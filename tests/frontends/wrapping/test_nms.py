"""`postprocess.nms`."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import graphs, scenes
from support.built import EITHER_WAY, emulation
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph import nms_ops, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.io import files

BATCH = [{"batch": [1, 2, 3]}]
YOLOV8 = {"x": "batch, 7, 200"}


def recipe(project, shapes=YOLOV8, samples=None, more=(), **nms):
    keys = {"profiles": BATCH, "postprocess": {"nms": {"format": "yolov8", "limit": 20} | nms}}
    if samples is not None:
        np.savez("samples.npz", **samples)
        keys["data"] = "samples.npz"
    return project.onnx_recipe(scenes.passing_on(**shapes), **keys | dict(more))


def assert_greedy(outputs, heads, limit=20, **options):
    for image, head in enumerate(heads):
        kept = scenes.greedy(head, limit=limit, **options)
        assert outputs["num_detections"][image].tolist() == [len(kept)]
        columns = scenes.corners_of(head), head[4:].max(0), head[4:].argmax(0)
        for name, values in zip(("boxes", "scores", "classes"), columns, strict=True):
            found = outputs[f"detection_{name}"][image]
            np.testing.assert_allclose(found[: len(kept)], values[kept], rtol=1e-5, atol=1e-4)
            assert len(found) == limit and not found[len(kept) :].any()


@EITHER_WAY
@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("limit", [30, 150], ids=["box by box", "in blocks"])
def test_it_equals_greedy_nms_on_a_crowd_a_chain_and_an_empty_scene(
    project, opened, agnostic, limit
):
    path = recipe(project, samples={"x": scenes.crowd(8)}, agnostic=agnostic, limit=limit)
    manifest = project.result("build", path)
    assert [(each["dtype"], each["shape"]) for each in manifest["bindings"]["outputs"]] == [
        ("int32", ["batch", 1]),
        ("float32", ["batch", limit, 4]),
        ("float32", ["batch", limit]),
        ("int32", ["batch", limit]),
    ]
    heads = np.concatenate([scenes.crowd(1, seed=5), scenes.chain(), 0 * scenes.chain()])
    assert_greedy(opened()({"x": heads}), heads, limit, agnostic=agnostic)


@EITHER_WAY
def test_a_large_limit_is_a_loop_and_not_thousands_of_nodes(project, opened):
    more = {"precision": "fp16"}
    project.run("build", recipe(project, samples={"x": scenes.crowd(8)}, limit=1000, more=more))
    assert len(files.load(project.folder / "build/net.onnx").nodes) < 100
    heads = np.concatenate([scenes.crowd(1, seed=5), scenes.chain()]).astype(np.float16)
    heads = heads.astype(np.float32)
    assert_greedy(opened()({"x": heads}), heads, 1000)


@given(st.integers(0, 10_000), st.integers(1, 30), st.sampled_from([0.0, 0.3, 0.6]), st.booleans())
def test_every_exact_form_keeps_the_boxes_that_greedy_nms_keeps(seed, boxes, threshold, ties):
    (head,) = scenes.crowd(1, boxes, 2, seed)
    head[4:] = head[4:].round(1) if ties else head[4:]
    scores = np.where(head[4:].max(0) > 0.25, head[4:].max(0), nms_ops.OUT)
    columns = np.float32([*scenes.corners_of(head).T, scores, head[4:].argmax(0)])[:, None]
    inputs = [gs.Variable(f"column{n}", np.float32, [1, boxes]) for n in range(6)]
    op = Formula(gs.Graph([], inputs, opset=20), "nms")
    candidates = nms_ops.Candidates(inputs[:4], *inputs[4:])
    best, order = candidates.best(op, 32)
    picks, is_filled = nms_ops.in_rounds(op, best, threshold, 5, 32)
    op.graph.outputs = [
        *nms_ops.greedy(op, candidates, threshold, 5),
        *nms_ops.greedy_in_a_loop(Formula(op.graph, "loop"), candidates, threshold, 5),
        *nms_ops.in_blocks(Formula(op.graph, "blocks"), candidates, threshold, 5),
        op.GatherElements(order, picks, axis=1),
        is_filled,
    ]
    walk.tidy(op.graph)
    found = list(
        Session(op.graph)({t.name: c for t, c in zip(inputs, columns, strict=True)}).values()
    )
    for picks, is_filled in zip(found[::2], found[1::2], strict=True):
        assert picks[is_filled].tolist() == scenes.greedy(head, threshold=threshold, limit=5)


@given(st.integers(0, 10_000), st.sampled_from([0.0, 0.05, 0.45]), st.sampled_from([3, 40, 400]))
def test_blocks_are_exact_on_more_boxes_than_one_holds(seed, threshold, limit):
    (head,) = scenes.crowd(1, 3 * nms_ops.BLOCK, 2, seed)
    columns = np.float32([*scenes.corners_of(head).T, head[4:].max(0), head[4:].argmax(0)])[:, None]
    columns[4][columns[4] <= 0.25] = nms_ops.OUT
    inputs = [gs.Variable(f"column{n}", np.float32, columns.shape[1:]) for n in range(6)]
    op = Formula(gs.Graph([], inputs, opset=20), "nms")
    candidates = nms_ops.Candidates(inputs[:4], *inputs[4:])
    op.graph.outputs = list(nms_ops.in_blocks(op, candidates, threshold, limit))
    walk.tidy(op.graph)
    feed = {tensor.name: column for tensor, column in zip(inputs, columns, strict=True)}
    picks, is_filled = Session(op.graph)(feed).values()
    assert picks[is_filled].tolist() == scenes.greedy(head, threshold=threshold, limit=limit)


@pytest.mark.parametrize(
    ("batch", "boxes", "limit", "has_a_loop"),
    [
        ([1, 8, 8], 200, 40, True),
        ([1, 2, 8], 200, 150, True),
        ([1, 2, 8], 200, 40, False),
        ([1, 8, 8], 200, 20, False),
        ([1, 8, 4096], 200, 40, False),
        ([1, 8, 8], [50, 200, 300], 40, False),
    ],
)
def test_blocks_are_used_where_they_pay_and_fit(project, batch, boxes, limit, has_a_loop):
    more = {"profiles": [{"batch": batch, "boxes": boxes}], "verify": {"max_gflops": 0.05}}
    shapes, samples = {"x": "batch, 7, boxes"}, {"x": scenes.crowd(8)}
    project.run("export", recipe(project, shapes, samples, more, limit=limit))
    ops = {node.op for node in files.load(project.folder / "build/net.onnx").nodes}
    assert ("Loop" in ops) == has_a_loop


def test_frames_of_any_size_get_blocks_too(project):
    text = """(float[batch, 3, 16, 16] x) => (float[batch, 6, 256] head) {
        features = Conv(x, w) shares = Sigmoid(features) head = Reshape(shares, shape) }"""
    model = graphs.model(text, w=graphs.normal(6, 3, 1, 1), shape=[0, 6, 256])
    keys = {
        "profiles": [BATCH[0] | {"frame_height": [8, 20, 40], "frame_width": [8, 30, 40]}],
        "preprocess": {"x": {"letterbox": 16}},
        "postprocess": {"nms": {"format": "yolov8", "score": 0.99, "limit": 150}},
    }
    project.run("build", project.onnx_recipe(model, **keys))
    assert "Loop" in {node.op for node in files.load(project.folder / "build/net.onnx").nodes}


def test_yolov5_multiplies_by_objectness(project):
    heads = scenes.crowd(3)
    objectness = np.random.default_rng(1).uniform(0.5, 1, (3, 1, 200)).astype(np.float32)
    given = np.concatenate([heads[:, :4], objectness, heads[:, 4:]], 1).transpose(0, 2, 1)
    project.run("export", recipe(project, {"x": "batch, 200, 8"}, {"x": given}, format="yolov5"))
    heads[:, 4:] *= objectness
    assert_greedy(emulation()({"x": given}), heads)


def test_boxes_and_scores_may_be_separate(project):
    heads = scenes.crowd(3)
    given = {"b": np.stack(list(map(scenes.corners_of, heads))), "s": heads[:, 4:].swapaxes(1, 2)}
    shapes = {"b": "batch, 200, 4", "s": "batch, 200, 3"}
    project.run("export", recipe(project, shapes, given, format="separate"))
    assert_greedy(emulation()(given), heads)


def test_extra_columns_go_with_their_box(project):
    heads, extras = scenes.crowd(3), graphs.normal(3, 6, 200)
    given = {"x": np.concatenate([heads, extras], 1)}
    project.run("export", recipe(project, {"x": "batch, 13, 200"}, given, classes=3))
    assert_greedy(outputs := emulation()(given), heads)
    kept = scenes.greedy(heads[1], limit=20)
    np.testing.assert_array_equal(outputs["detection_extras"][1], extras[1].T[kept])


@EITHER_WAY
def test_rounds_are_exact_on_a_crowd(project, opened):
    keys = {"profiles": [BATCH[0] | {"boxes": [50, 200, 1100]}]}
    path = recipe(project, {"x": "batch, 7, boxes"}, {"x": scenes.crowd(8)}, keys, rounds=12)
    assert not project.result("build", path)["warnings"]
    assert_greedy(opened()({"x": scenes.crowd(3, seed=5)}), scenes.crowd(3, seed=5))


@pytest.mark.parametrize("shortcut", [{"rounds": 3}, {"candidates": 20}])
def test_the_check_says_when_the_data_reaches_a_shortcuts_limit(project, shortcut):
    path = recipe(project, samples={"x": scenes.chain().repeat(4, 0)}, **shortcut)
    ((key, value),) = shortcut.items()
    assert f"`{key}: {value}` is too few" in " ".join(project.result("export", path)["warnings"])


def test_with_no_detection_the_raw_head_is_compared(project):
    path = recipe(project, samples={"x": scenes.crowd(4)}, score=5000)
    manifest = project.result("build", path)
    assert "NO SAMPLE HAS A CLEAR DETECTION" in str(manifest["warnings"])
    assert len(manifest["bindings"]["outputs"]) == 4
    project.write("faulty.py", "def damage(graph):\n    graph.outputs[-1].inputs[0].op = 'Neg'")
    error = project.error("export", path, "--set", "passes.extra=faulty.py:damage", exits=1)
    assert "before NMS` is off" in " ".join(error.split())


@pytest.mark.parametrize(
    ("shapes", "nms", "words"),
    [
        (YOLOV8, {"format": "yolov5"}, ["[2, 7, 200]", "those outputs: `format: yolov8`"]),
        ({"x": "batch, 7"}, {}, ["no format fits", "[batch, 4 + classes, boxes]"]),
        (YOLOV8, {"output": "x_ou"}, ["no output `x_ou`", "x_out"]),
        (YOLOV8 | {"y": "batch, 7, 200"}, {}, ["several outputs", "name it with `output`"]),
        (YOLOV8, {"keypoints": 3}, ["keypoints of 3 values"]),
        (YOLOV8, {"candidates": 5}, ["cannot fill"]),
    ],
)
def test_a_head_that_does_not_fit_is_explained(project, shapes, nms, words):
    error = project.error("export", recipe(project, shapes, **nms), exits=2)
    assert "net.yaml:" in error and all(each in error for each in words), error


def test_16_bits_leave_the_suppression_in_fp32_and_the_report_draws_the_boxes(project):
    text = """(float[batch, 3, 16, 16] x) => (float[batch, 6, 256] head) {
        features = Conv<pads = [1, 1, 1, 1]>(x, w)
        shares = Sigmoid(features)
        flat = Reshape(shares, shape)
        head = Mul(flat, spans)
    }"""
    spans = np.float32([16, 16, 8, 8, 1, 1])[:, None]
    model = graphs.model(text, w=graphs.normal(6, 3, 3, 3) / 4, shape=[0, 6, 256], spans=spans)
    nms = {"format": "yolov8", "score": 0.9, "limit": 10}
    path = project.onnx_recipe(model, profiles=BATCH, precision="fp16", postprocess={"nms": nms})
    assert "0 lost, 0 gained" in project.run("build", path, "--report", "page.html").stdout
    dtypes = {n.op: n.inputs[0].dtype for n in files.load(project.folder / "build/net.onnx").nodes}
    assert (dtypes["Conv"], dtypes["ArgMax"]) == (np.float16, np.float32)
    page = (project.folder / "page.html").read_text(encoding="utf-8")
    assert "data:image/jpeg;base64" in page and "<rect" in page
