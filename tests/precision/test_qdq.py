"""int8 and fp8: where the Q/DQ nodes go, and what makes them accurate."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import graphs
from support.graphs import normal, ops
from support.precisions import Export, residual_block, save_samples, weight
from support.project import statuses
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.precision import formats
from trtbuild.precision.calibrate import smoothing
from trtbuild.precision.calibrate.regions import regions_of
from trtbuild.precision.layers import quantizable

BOTH = pytest.mark.parametrize("precision", ["int8", "fp8"])
FP8_GPUS = {"compute_capabilities": [89]}
SKEWED = np.geomspace(0.01, 10, 16)


@BOTH
def test_placement(project, precision):
    keys = {"precision": precision, "data": save_samples(project, 3, 8, 8), "builder": FP8_GPUS}
    export = Export.of(project, residual_block(), "build", **keys)
    quantized = dict.fromkeys(["one", "two", "three", "head"], precision)
    assert export.layers == {"stem": "fp16"} | quantized
    assert export.dequantized("one") == [True, True, False]
    assert export.dequantized("join") == [False, True]
    assert export.node("join").inputs[1] is export.node("one").inputs[0]
    # The input and the output have a Cast each, and the head has two for its fp32 scales.
    assert ops(export.graph)["Cast"] == 4
    data, weights = (tensor.inputs[0] for tensor in export.node("one").inputs[:2])
    assert (data.inputs[1].values.shape, weights.inputs[1].values.shape) == ((), (16,))
    assert str(weights.inputs[0].values.dtype) == formats.DTYPES[precision]
    for node in (data, weights):
        assert node.inputs[1].values.dtype == np.float16
        assert not node.inputs[2].values.any()
    assert 1e-3 < export.error(x=normal(4, 3, 8, 8)) < 0.1


@pytest.mark.parametrize(
    ("call", "x", "w", "y", "axis"),
    [
        ("MatMul(x, w)", "5, 16", (16, 24), "5, 24", 1),
        ("Gemm(x, w)", "16", (16, 24), "24", 1),
        ("Gemm<transB = 1>(x, w)", "16", (24, 16), "24", 0),
        ("Conv(x, w)", "16, 6", (24, 16, 3), "24, 4", 0),
        ("Conv<group = 16>(x, w)", "16, 6, 6", (16, 1, 3, 3), "16, 4, 4", 0),
        ("ConvTranspose(x, w)", "16, 4, 4", (16, 24, 3, 3), "24, 6, 6", 1),
    ],
)
def test_each_output_channel_has_its_own_scale(project, call, x, w, y, axis):
    shape = [1] * len(w)
    shape[axis] = -1
    weights = weight(*w, seed=0) * np.float32(np.geomspace(0.01, 1, w[axis])).reshape(shape)
    proto = graphs.model(
        f"(float[batch, {x}] x) => (float[batch, {y}] y) {{ y = {call} }}", w=weights
    )
    keys = {
        "precision": "int8",
        "data": "random",
        "verify": {"worst_channel": 0.1, "max_trials": 0},
    }
    export = Export.of(project, proto, "build", **keys)
    assert export.report["compute_share"]["int8"] > 0.9
    assert "calibrated on random inputs" in export.warnings


@BOTH
@given(largest=st.floats(0, 3e38))
def test_no_scale_is_zero_or_infinite(precision, largest):
    scale = formats.scale_for(largest, precision)
    assert 0 < scale == scale.astype(np.float16) < np.inf
    assert scale * formats.LARGEST_CODE[precision] >= min(largest, 4e6) * 0.999


@BOTH
def test_masks_residual_streams_and_dead_tensors(project, precision):
    text = """(float[batch, 4, 16] x, bool[batch, 1, 4] mask) => (float[batch, 4, 16] y) {
        [query] q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(x)
        [scores] s = MatMul(q, k)
        [hide] masked = Where(mask, s, huge)
        p = Softmax(masked)
        v = MatMul(p, x)
        nothing = Mul(v, zero)
        [dead] d = MatMul(nothing, w)
        [stream] r = Add(d, v)
        [last] y = MatMul(r, w)
    }"""
    w = weight(16, 16, seed=0) * np.float32([0] + [0.2] * 15)
    proto = graphs.model(text, w=w, huge=np.finfo(np.float32).min, zero=np.float32(0))
    export = Export.of(project, proto, precision=precision, data="random")
    assert [export.layers[name] for name in ("query", "scores", "last")] == [
        precision,
        "fp16",
        precision,
    ]
    assert not any(export.dequantized("hide") + export.dequantized("stream"))
    assert all(((scale > 0) & (scale < 1.5)).all() for scale in export.scales())


def test_boxes_do_not_erase_scores(project):
    manifest = project.result(
        "build",
        project.case_recipe(
            "int8_boxes_and_scores", data="random", verify={"worst_channel": 0.01, "max_trials": 0}
        ),
    )
    assert statuses(manifest)["precision"] == "passed"
    assert [layer["precision"] for layer in manifest["precision"]["layers"]] == [
        "fp16",
        "int8",
        "int8",
    ]


def test_skewed_channels_between_convolutions_are_evened_out_for_free(project):
    keys = {
        "precision": "int8",
        "data": save_samples(project, 3, 8, 8),
        "verify": {"max_trials": 0},
    }
    export = Export.of(project, residual_block(SKEWED), **keys)
    assert export.error(x=normal(4, 3, 8, 8)) < 0.06
    assert not any(
        walk.producer(export.node(n).inputs[0].inputs[0].inputs[0].inputs[0].inputs[0], "Mul")
        for n in ("one", "three")
    )


def test_an_outlier_channel_is_smoothed_into_the_weight(project):
    gains = np.float32([200] + [1] * 31)
    text = (
        "(float[batch, 32] x) => (float[batch, 32] y) { big = Mul(x, gains)\n y = MatMul(big, w) }"
    )
    proto = graphs.model(text, gains=gains, w=weight(32, 32, seed=0) / gains[:, None])
    export = Export.of(project, proto, precision="int8", data=save_samples(project, 32, count=200))
    assert (export.report["calibration"]["smoothed"], export.report["trials"]) == (1, 0)
    assert export.error(x=normal(4, 32)) < 0.1


REGION = """(float[1, 8, 6, 6] x) => (float y) {{
    a = Conv(x, w, b)
    r = {}
    c = Conv<group = 2>(r, half)
    {}
}}"""


@pytest.mark.parametrize(
    ("between", "rest", "folds"),
    [
        ("LeakyRelu(a)", "y = Relu(c)", True),
        ("MaxPool<kernel_shape = [2, 2]>(a)", "s = Add(c, r)\n y = Conv(s, w)", True),
        ("Relu(a)", "p = GlobalAveragePool(r)\n y = Mul(c, p)", True),
        (
            "Relu(a)",
            "p = ReduceMean<keepdims = 0>(r, axes)\n q = ReduceSum(c)\n y = Mul(p, q)",
            True,
        ),
        ("Sigmoid(a)", "y = Relu(c)", False),
        ("Add(a, x)", "y = Relu(c)", False),
        ("Relu(a)", "y = Mul(c, r)", False),
        ("Relu(a)", "y = Add(c, r)", False),
    ],
)
def test_rescaling_a_region_keeps_the_function(between, rest, folds):
    weights = {"w": normal(8, 8, 1, 1), "b": normal(8), "half": normal(8, 4, 1, 1), "axes": [-1, 2]}
    graph = graphs.graph(REGION.format(between, rest).replace("float y", "y"), **weights)
    changed = skeleton.copy(graph)
    layers = quantizable(changed, "int8")
    assert ("r" in regions_of(changed, layers)) == folds
    smoothing.apply(changed, layers, {"r": np.geomspace(0.1, 10, 8)})
    inputs = {"x": normal(1, 8, 6, 6)}
    np.testing.assert_allclose(
        Session(changed)(inputs)["y"], Session(graph)(inputs)["y"], 1e-3, 1e-4
    )


UNJUDGED = {"metric": "trtbuild.accuracy.metrics:relative_error", "tolerance": 1}


@pytest.mark.parametrize("call", ["y = Gemm(x, w)", "p = MatMul(x, w)\n y = Add(p, b)"])
def test_the_bias_takes_back_what_rounding_the_weight_shifts(project, call):
    w = np.full((256, 8), 0.003, np.float32)
    w[0] = 1  # so the others round to zero
    proto = graphs.model(
        f"(float[batch, 256] x) => (float[batch, 8] y) {{ {call} }}", w=w, b=normal(8, scale=0.1)
    )
    x = 1 + normal(40, 256, scale=0.01)
    np.save(project.folder / "x.npy", x)
    project.write("old.ranges", '{"format": 1, "clip": {"x": 1.1}}')
    keys = {"precision": "int8", "data": "x.npy", "verify": UNJUDGED}
    plain = Export.of(project, proto, calibration={"cache": "old.ranges"}, **keys)
    assert Export.of(project, proto, **keys).error(x=x) < 0.02 < 0.3 < plain.error(x=x)


def test_keep_holds_a_layer_out_of_int8(project):
    keep = {"two": "fp16", "head": "fp32"}
    export = Export.of(project, residual_block(), precision="int8", data="random", keep=keep)
    assert export.layers == {"stem": "fp16", "one": "int8", "three": "int8"} | keep
    assert not any(export.dequantized("join"))


def test_for_tensorrt_8_the_scales_and_weights_stay_floats(project):
    keys = {"precision": "int8", "data": "random", "target": "tensorrt-8.6"}
    export = Export.of(project, residual_block(), **keys)
    assert ops(export.graph)["QuantizeLinear"] == ops(export.graph)["DequantizeLinear"] == 8
    assert {scale.dtype.name for scale in export.scales()} == {"float32"}
    assert "--int8 --fp16" in export.warnings


def trained_with_qdq(scale):
    text = """(float[batch, 16] x) => (float[batch, 16] y) {
        q = QuantizeLinear(x, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(codes, fine, zero)
        [layer] p = MatMul(d, w)
        [plain] y = MatMul(p, other)
    }"""
    codes = (normal(16, 16) * 30).astype(np.int8)
    constants = {"scale": np.float32(0.0317), "fine": np.float32(scale), "zero": np.int8(0)}
    return graphs.model(text, opset=13, codes=codes, other=weight(16, 16, seed=1), **constants)


def test_a_model_with_qdq_passes_through(project):
    export = Export.of(project, trained_with_qdq(0.01), "build", precision="int8")
    assert export.scales() == [np.float32(0.0317), np.float32(0.01)]
    assert export.layers == {"layer": "int8", "plain": "fp32"}
    assert "has Q/DQ nodes already" in export.warnings


@pytest.mark.parametrize(("scale", "dtype"), [(0.01, "float16"), (1e-6, "float32")])
def test_fp16_puts_no_cast_between_a_dq_and_its_layer(project, scale, dtype):
    keys = {"precision": "fp16", "passes": {"skip": ["wide_scales"]}}
    export = Export.of(project, trained_with_qdq(scale), "build", **keys)
    assert export.layers == {"layer": "int8", "plain": "fp16"}
    assert {each.dtype.name for each in export.scales()} == {dtype}
    onnx.checker.check_model(project.folder / "build" / "net.onnx", full_check=True)


def test_a_model_that_passes_through_blames_no_pass_that_it_never_tried(project):
    export = Export.of(project, trained_with_qdq(0.01), precision="int8")
    assert [
        each["declined"] for each in export.manifest["passes"] if each["name"] == "fast_gelu"
    ] == [[]]
