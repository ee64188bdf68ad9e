import numpy as np
import pytest

from support.graphs import graph, model, normal, ops
from support.project import statuses
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.session import Session

LEVELS = np.random.default_rng(0).integers(0, 256, (8, 8)).astype(np.uint8)
PAIR = """(float[n, 8] x) => (float[n, 8] y) {
    q = QuantizeLinear<axis=1>(x, scale, zero)
    y = DequantizeLinear<axis=1>(q, scale, zero)
}"""


def pair(zero):
    return graph(PAIR, scale=np.linspace(0.005, 0.03, 8, dtype=np.float32), zero=zero)


@pytest.mark.parametrize("zero", [LEVELS[0], LEVELS[1].view(np.int8), np.zeros(8, np.uint8)])
def test_an_asymmetric_pair_rounds_and_saturates_in_floats(rewriting, zero):
    rewriting("quantized", pair(zero), removes=["QuantizeLinear", "DequantizeLinear", "Cast"])


def test_uint8_around_128_stays_quantized(rewriting):
    net = pair(np.full(8, 128, np.uint8))
    rewriting("quantized", net)
    assert ops(net) == {"QuantizeLinear": 1, "DequantizeLinear": 1}


def test_leaves_a_symmetric_pair():
    assert_untouched("quantized", pair(np.zeros(8, np.int8)))


def test_a_dynamically_quantized_product(rewriting):
    text = """(float[n, 8] x) => (float[n, 8] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        exact = MatMulInteger(q, w, zero, w_zero)
        wide = Cast<to=1>(exact)
        y = Mul(wide, scale)
    }"""
    net = graph(text, w=LEVELS, w_zero=LEVELS[0])
    rewriting("quantized", net, removes=["DynamicQuantizeLinear", "MatMulInteger"])


def test_a_qlinear_convolution_with_a_scale_a_channel(rewriting):
    text = """(float[n, 2, h, 5] x) => (float[n, 8, ?, 4] y) {
        q = QuantizeLinear(x, s, z)
        c = QLinearConv(q, s, z, w, ws, wz, out, z, bias)
        y = DequantizeLinear(c, out, z)
    }"""
    net = graph(
        text,
        s=np.float32(0.031),
        z=np.uint8(100),
        w=LEVELS.reshape(8, 2, 2, 2),
        ws=np.linspace(0.003, 0.01, 8, dtype=np.float32),
        wz=np.full(8, 120, np.uint8),
        out=np.float32(0.043),
        bias=np.arange(8, dtype=np.int32) * 500,
    )
    rewriting("quantized", net, removes=["QLinearConv"])


@pytest.mark.slow
def test_a_published_dynamically_quantized_model_builds(project):
    from huggingface_hub import hf_hub_download

    recipe = project.recipe(
        model={"onnx": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")},
        inputs={"input_ids": {"range": [1000, 20000]}},
        profiles=[{"batch_size": [1, 2, 4], "sequence_length": [8, 32, 64]}],
    )
    assert statuses(project.result("build", recipe))["passes"] == "passed"


def test_a_source_that_rounds_keeps_its_tolerance_once_that_is_written_in_floats(project):
    text = """(float[4, 32] x) => (float[4, 32] y) {
        levels, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(levels, w, zero) wide = Cast<to=1>(sums) y = Mul(wide, scale) }"""
    source = model(text, w=normal(32, 32, scale=20, dtype=np.int8))
    assert project.result("export", project.onnx_recipe(source))["arithmetic"] == "int8"


@pytest.mark.parametrize("depth", [8, 300, 4096, 20_000])
@pytest.mark.parametrize("zero", [0, 255])
def test_an_integer_result_past_what_float32_holds_is_exact(depth, zero):
    x, w = (np.random.default_rng(n).integers(200, 256, (depth, 3), np.uint8) for n in (0, 1))
    x = x.T ^ np.uint8(zero)
    text = f"(uint8[3, {depth}] x) => (int32[3, 3] y) {{ y = MatMulInteger(x, w, zero) }}"
    apply("quantized", net := graph(text, w=w, zero=np.uint8(zero)))
    assert "MatMulInteger" not in ops(net)
    assert np.array_equal(Session(net)({"x": x})["y"], (x.astype(np.int64) - zero) @ w)
