"""No CPU runtime has these ops, so each is compared with numpy or torch code of its own."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from support import plugins
from support.graphs import ints, normal, ops
from support.plugins import graph, written
from support.project import statuses
from support.rewriting import apply, assert_untouched, context_for
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph import walk
from trtbuild.passes.registry import PASSES
from trtbuild.passes.runner import run_passes
from trtbuild.records.graph import Origin

EFFICIENT = {"score_threshold": 0.3, "iou_threshold": 0.25, "max_output_boxes": 6}
BATCHED = {"scoreThreshold": 0.3, "iouThreshold": 0.25, "topK": 7, "keepTopK": 6}
DETECTIONS = "float[n, 6, 4] kept, float[n, 6] best"


def assert_computes(net, inputs, expected, **options):
    """The reference gives `expected`, and so does the graph that the passes leave."""
    results = [Session(emulated(net))(inputs)]
    run_passes(net, PASSES, context_for(net, **options))
    assert not any(node.domain for node in walk.nodes(net))
    for result in [*results, Session(net)(inputs)]:
        for actual, wanted in zip(result.values(), expected, strict=True):
            assert actual.shape == np.shape(wanted)
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


@pytest.fixture
def computes(rewriting):
    """As `assert_computes`, and the graph builds. On a GPU, its plan gives `expected` too."""

    def check(net, inputs, expected, **options):
        assert_computes(net, inputs, expected, **options)
        pairs = zip(net.outputs, expected, strict=True)
        named = {tensor.name: np.asarray(values, tensor.dtype) for tensor, values in pairs}
        rewriting.assert_runs(net, [inputs], [named], 1e-4, **options)

    return check


def scene(seed, *box_shape, count=12):
    """Two images of crowded boxes, some with flipped corners, and their scores for 3 classes."""
    rng = np.random.default_rng(seed)
    low = rng.uniform(0, 20, (2, count, *box_shape, 2))
    boxes = np.concatenate([low, low + rng.uniform(-8, 40, low.shape)], -1).astype(np.float32)
    return {"boxes": boxes, "scores": rng.random((2, count, 3), np.float32) ** 2}


def efficient(attributes, boxes="n, 12, 4", anchors=None):
    count = boxes.split(", ")[1]
    text = f"""(float[{boxes}] boxes, float[n, {count}, 3] scores)
        => (int32[n, 1] count, {DETECTIONS}, int32[n, 6] classes) {{
        count, kept, best, classes = TRT.EfficientNMS_TRT<{written(attributes)}>(
            boxes, scores{"" if anchors is None else ", anchors"}) }}"""
    return graph(text, 12, **{} if anchors is None else {"anchors": anchors[None]})


def efficient_outputs(inputs, attributes, anchors=None):
    images = zip(*inputs.values(), strict=True)
    found = [plugins.efficient_nms(*image, anchors, attributes) for image in images]
    rows = np.stack([each for each, _ in found])
    return [[[count] for _, count in found], rows[..., :4], rows[..., 4], rows[..., 5]]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 99),
    per_class=st.booleans(),
    has_anchors=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "background_class": st.integers(-1, 2),
            "score_threshold": st.sampled_from([0.0, 0.3, 0.65]),
            **dict.fromkeys(
                ["box_coding", "class_agnostic", "score_activation"], st.integers(0, 1)
            ),
        }
    ),
)
def test_efficient_nms(seed, per_class, has_anchors, options):
    inputs, attributes = scene(seed, *([3] if per_class else [])), EFFICIENT | options
    anchors = scene(seed + 1)["boxes"][0] if has_anchors else None
    inputs["boxes"] /= 40 if has_anchors else 1
    net = efficient(attributes, "n, 12, 3, 4" if per_class else "n, 12, 4", anchors)
    assert_computes(net, inputs, efficient_outputs(inputs, attributes, anchors))


@pytest.mark.parametrize(("boxes", "count"), [("12", 12), ("1800", 1800), ("m", 1), ("m", 1800)])
def test_efficient_nms_builds(computes, boxes, count):
    inputs, net = scene(0, count=count), efficient(EFFICIENT, f"n, {boxes}, 4")
    dims = {"m": [1, 100, 2000]} if boxes == "m" else {}
    computes(net, inputs, efficient_outputs(inputs, EFFICIENT), dims=dims)


def test_efficient_nms_counts_a_value_on_a_threshold_as_over_it():
    attributes = EFFICIENT | {"score_threshold": 0.5, "iou_threshold": 0.5}
    boxes = np.float32([[[0, 0, 4, 4], [0, 0, 4, 2], [9, 9, 10, 10]]] * 2)
    inputs = {"boxes": boxes, "scores": np.float32([[[0.9, 0, 0], [0.8, 0, 0], [0.5, 0, 0]]] * 2)}
    expected = efficient_outputs(inputs, attributes)
    assert expected[2][0, :3].tolist() == pytest.approx([0.9, 0.5, 0])
    assert_computes(efficient(attributes, "n, 3, 4"), inputs, expected)


def batched(name, attributes, columns=1):
    count = "n" if name == "BatchedNMS_TRT" else "n, 1"
    return graph(f"""(float[n, 12, {columns}, 4] boxes, float[n, 12, 3] scores)
        => (int32[{count}] count, {DETECTIONS}, float[n, 6] classes) {{
        count, kept, best, classes = {name}<{written(attributes)}>(boxes, scores) }}""")


def batched_rows(inputs, **options):
    limits = {"least": 0.3, "iou": 0.25, "top": 7, "limit": 6} | options
    images = zip(*inputs.values(), strict=True)
    return np.stack([plugins.batched_nms(*image, **limits) for image in images])


@pytest.mark.parametrize(
    ("name", "columns", "normalized"), [("BatchedNMS_TRT", 1, 1), ("BatchedNMSDynamic_TRT", 3, 0)]
)
def test_batched_nms(computes, name, columns, normalized):
    options = {"backgroundLabelId": 0, "isNormalized": normalized, "clipBoxes": normalized}
    inputs = scene(3, columns)
    inputs["boxes"] /= 30 if normalized else 1
    rows = batched_rows(inputs, background=0, pixel=1 - normalized)
    count = (rows[..., 5] >= 0).sum(1, keepdims=not normalized)
    boxes = rows[..., :4].clip(0, 1) if normalized else rows[..., :4]
    expected = [count, boxes, rows[..., 4], rows[..., 5]]
    computes(batched(name, BATCHED | options, columns), inputs, expected)


@pytest.mark.parametrize(("columns", "top"), [(1, 2), (3, -1)])
def test_mmdeploys_batched_nms(computes, columns, top):
    net = graph(f"""(float[n, 12, {columns}, 4] boxes, float[n, 12, 3] scores)
        => (float[n, 6, 5] table, int64[n, 6] labels, int32[n, 6] index) {{
        table, labels, index = mmdeploy.TRTBatchedNMS<score_threshold=0.3, iou_threshold=0.25,
            topk={top}, keep_topk=6, background_label_id=-1, clip_boxes=0, is_normalized=0,
            num_classes=3, return_index=1>(boxes, scores) }}""")
    inputs = scene(4, columns)
    rows = batched_rows(inputs, background=-1, top=top if top > 0 else None, sorts=False)
    computes(net, inputs, [rows[..., :5], rows[..., 5], rows[..., 6]])


def test_only_the_nms_itself_needs_fp32():
    net = graph(f"""(float[n, 12, 4] boxes, float[n, 12, 3] x)
        => (int32[n, 1] count, {DETECTIONS}, int32[n, 6] classes) {{
        scores = Erf(x)
        count, kept, best, classes = TRT.EfficientNMS_TRT<{written(EFFICIENT)}>(boxes, scores)
    }}""")
    origins = {}
    apply("plugin_ops", net, origins=origins)
    assert [n.op for n in net.nodes if not origins.get(n.name, Origin()).needs_fp32] == ["Erf"]


def test_a_release_that_ships_a_plugin_keeps_it():
    assert_untouched("plugin_ops", efficient(EFFICIENT), target="tensorrt-11")
    assert_untouched(
        "plugin_ops", net := batched("BatchedNMS_TRT", BATCHED), target="tensorrt-10.3"
    )
    apply("plugin_ops", net, target="tensorrt-11")
    assert "BatchedNMS_TRT" not in ops(net)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"topK": 7}, "lacks the attribute(s) `scoreThreshold`"),
        (BATCHED | {"keepTopK": 0}, "at least one box"),
        (BATCHED | {"isNormalized": 0, "caffeSemantics": 0}, "adds a pixel"),
    ],
)
def test_says_why_a_plugin_node_stays(attributes, reason):
    assert_untouched("plugin_ops", batched("BatchedNMS_TRT", attributes), because=reason)


def test_a_build_checks_the_detections_and_says_what_the_reference_is(project):
    text = f"""(float[batch, 12, 7] x) => (int32[batch, 1] count, float[batch, 6, 4] kept,
        float[batch, 6] best, int32[batch, 6] classes) {{
        boxes, logits = Split<axis=2, split=[4, 3]>(x)
        scores = Sigmoid(logits)
        count, kept, best, classes = TRT.EfficientNMS_TRT<{written(EFFICIENT)}>(boxes, scores) }}"""
    recipe = project.onnx_recipe(plugins.model(text, 12), profiles=[{"batch": [1, 2, 4]}])
    result = project.result("export", recipe)
    assert statuses(result)["passes"] == "passed"
    assert "no CPU runtime has EfficientNMS_TRT" in " ".join(result["warnings"])


def mmdeploy(node, inputs, *outputs, **weights):
    """One node at opset 11, as mmdeploy exports it. The first axis of `x` is dynamic."""

    def declared(name, shape):
        return f"float[{', '.join(map(str, ['n', *shape[1:]] if name == 'x' else shape))}] {name}"

    sources = ", ".join(declared(name, values.shape) for name, values in inputs.items())
    results = ", ".join(
        f"float[{', '.join('?' * each.ndim)}] y{index}" for index, each in enumerate(outputs)
    )
    names = ", ".join(f"y{index}" for index in range(len(outputs)))
    net = graph(f"({sources}) => ({results}) {{ {names} = {node} }}", 11, **weights)
    return net, inputs, [np.asarray(each) for each in outputs]


X = normal(2, 4, 6, 7)
TWO = {"dims": {"n": 2}}
T = torch.from_numpy


@pytest.mark.parametrize(("mode", "padding", "align"), [(0, 0, 0), (1, 1, 1), (2, 2, 1)])
def test_grid_sampler(computes, mode, padding, align):
    grid = normal(2, 3, 5, 2)
    node = (
        f"mmdeploy.grid_sampler<interpolation_mode={mode}, padding_mode={padding}, "
        f"align_corners={align}>(x, grid)"
    )
    expected = torch.grid_sampler(T(X), T(grid), mode, padding, bool(align))
    computes(*mmdeploy(node, {"x": X, "grid": grid}, expected), **TWO)


def test_grid_sampler_on_a_volume():
    inputs = {"x": normal(2, 2, 3, 4, 5), "grid": normal(2, 2, 2, 2, 3)}
    expected = torch.grid_sampler(*map(T, inputs.values()), 0, 0, False)
    assert_computes(*mmdeploy("mmdeploy.grid_sampler(x, grid)", inputs, expected), **TWO)


def test_instance_normalization(computes):
    gain, bias = normal(2, 4)
    expected = functional.instance_norm(T(X), weight=T(gain), bias=T(bias), eps=0.1)
    node = "mmdeploy.TRTInstanceNormalization<epsilon=0.1>(x, gain, bias)"
    computes(*mmdeploy(node, {"x": X}, expected, gain=gain, bias=bias))


@pytest.mark.parametrize("align", [False, True])
def test_bicubic_interpolation(computes, align):
    expected = functional.interpolate(T(X), None, (2, 3), "bicubic", align)
    node = f"mmdeploy.TRTBicubicInterpolate<scale_factor=[2.0, 3.0], align_corners={align:d}>(x)"
    computes(*mmdeploy(node, {"x": X}, expected))


def sampled(image, ys, xs, padding="zeros"):
    """Bilinear samples of [channels, height, width], at pixel coordinates of any one 2-D shape."""
    grid = np.stack([(2 * xs + 1) / image.shape[2] - 1, (2 * ys + 1) / image.shape[1] - 1], -1)
    options = {"padding_mode": padding, "align_corners": False}
    return functional.grid_sample(T(image)[None], T(grid).float()[None], **options)[0].numpy()


@pytest.mark.parametrize("is_modulated", [False, True])
def test_deformable_convolution(computes, is_modulated):
    weight, bias = normal(3, 4, 2, 3), normal(3) * is_modulated
    inputs = {"x": X, "shifts": normal(2, 12, 4, 5, seed=1), "mask": normal(2, 6, 4, 5, seed=2)}
    expected, (ys, xs) = np.zeros((2, 3, 4, 5)) + bias[:, None, None], np.indices((4, 5))
    for image, row, column in np.ndindex(2, 2, 3):
        tap = 3 * row + column
        down, across = inputs["shifts"][image, 2 * tap : 2 * tap + 2]
        values = sampled(X[image], 2 * ys - 1 + row + down, xs + column + across)
        values = values * inputs["mask"][image, tap] if is_modulated else values
        expected[image] += np.einsum("oc,chw->ohw", weight[:, :, row, column], values)
    node = (
        "mmdeploy.MMCVModulatedDeformConv2d<stride=[2, 1], padding=[1, 0]>(x, shifts, mask, w, b)"
    )
    if not is_modulated:
        node = "mmdeploy.MMCVDeformConv2d<stride=[2, 1], padding=[1, 1, 0, 0]>(x, shifts, w)"
        del inputs["mask"]
    computes(*mmdeploy(node, inputs, expected, w=weight, b=bias), **TWO)


ROIS = np.float32([[0, 1, 2, 5, 5], [1, 2, 1, 11, 9], [1, 4, 4, 6, 9], [0, 2, 2, 12, 10]])
BINS = "output_height=2, output_width=3, sampling_ratio=2"


def roi_aligned(features, roi, scale, shift):
    left, top, right, bottom = roi[1:] * scale - shift
    ys, xs = (np.indices((4, 6)) + 0.5) / np.array([4, 6])[:, None, None]
    places = top + ys * (bottom - top), left + xs * (right - left)
    return sampled(features[int(roi[0])], *places, "border").reshape(-1, 2, 2, 3, 2).mean((2, 4))


@pytest.mark.parametrize("aligned", [0, 1])
def test_roi_align(computes, aligned):
    node = f'mmcv.MMCVRoiAlign<{BINS}, spatial_scale=0.5, mode="avg", aligned={aligned}>(x, rois)'
    expected = np.stack([roi_aligned(X, roi, 0.5, aligned / 2) for roi in ROIS])
    computes(*mmdeploy(node, {"x": X, "rois": ROIS}, expected))


def test_roi_align_over_a_pyramid(computes):
    pyramid = {"fine": normal(2, 4, 12, 14, seed=1), "x": X}
    levels = np.log2(np.sqrt((ROIS[:, 3:] - ROIS[:, 1:3]).prod(1)) / 3).clip(0, 1).astype(int)
    assert set(levels) == {0, 1}
    pooled = [
        roi_aligned([*pyramid.values()][level], roi, 0.5**level, 0.5)
        for roi, level in zip(ROIS, levels, strict=True)
    ]
    node = f"""mmdeploy.MMCVMultiLevelRoiAlign<{BINS}, aligned=1, pool_mode=1, finest_scale=3,
        roi_scale_factor=-1.0, featmap_strides=[1.0, 2.0]>(rois, fine, x)"""
    computes(*mmdeploy(node, {"rois": ROIS} | pyramid, np.stack(pooled)), **TWO)


def test_gather_topk(computes):
    picks = ints(3, 0, 0, 1, 2, 3).reshape(2, 3)
    expected = X[np.arange(2)[:, None], picks]
    computes(*mmdeploy("mmdeploy.GatherTopk(x, picks)", {"x": X}, expected, picks=picks), **TWO)


def test_grid_priors(computes):
    base = normal(2, 4)
    shifts = [[8 * x, 4 * y] * 2 for y in range(2) for x in range(3)]
    expected = np.array([anchor + shift for shift in shifts for anchor in base])
    node = "mmdeploy.GridPriorsTRT<stride_h=4, stride_w=8>(base, x, columns)"
    computes(*mmdeploy(node, {"x": normal(2), "columns": normal(3)}, expected, base=base))


def test_scaled_dot_product_attention(computes):
    inputs = {"x": X[:, 0], "key": X[:, 1], "value": X[:, 2], "mask": normal(6, 6)}
    query, key, value, mask = map(T, inputs.values())
    expected = [
        functional.scaled_dot_product_attention(query, key, each, mask)
        for each in (value, torch.eye(6).expand(2, 6, 6))
    ]
    node = "mmdeploy.ScaledDotProductAttentionTRT(x, key, value, mask)"
    computes(*mmdeploy(node, inputs, *expected), **TWO)


def test_multi_scale_deformable_attention(computes):
    sizes, starts = ints(3, 4, 2, 3).reshape(2, 2), ints(0, 12)
    values, weights = normal(2, 18, 2, 3), normal(2, 5, 2, 2, 4, seed=1)
    places = normal(2, 5, 2, 2, 4, 2, seed=2, scale=0.4) + 0.5
    expected = np.zeros((2, 5, 2, 3))
    for image, head, level in np.ndindex(2, 2, 2):
        (height, width), start = sizes[level], starts[level]
        features = values[image, start : start + height * width, head].T.reshape(3, height, width)
        xs, ys = np.moveaxis(places[image, :, head, level], 2, 0)
        found = sampled(features.copy(), ys * height - 0.5, xs * width - 0.5)
        expected[image, :, head] += (found * weights[image, :, head, level]).sum(2).T
    node = "mmdeploy.MMCVMultiScaleDeformableAttention(x, sizes, starts, places, weights)"
    inputs = {"x": values, "places": places, "weights": weights}
    computes(*mmdeploy(node, inputs, expected.reshape(2, 5, 6), sizes=sizes, starts=starts), **TWO)
