import numpy as np
import pytest

from support import graphs, plan_program
from support.graphs import normal, ops
from support.rewriting import apply, assert_untouched, context_for
from trtbuild.graph import walk


def half(*shape, seed=0):
    return normal(*shape, seed=seed, scale=0.1, dtype=np.float16)


def layer(nodes, width=128, **weights):
    text = f"(float16[batch, {width}] x) => (float16[batch, 32] y) {{ {nodes} }}"
    return graphs.graph(text, **weights)


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        ("y = MatMul(x, w)", {"w": half(128, 32)}),
        ("y = Gemm(x, w)", {"w": half(128, 32)}),
        ("y = Gemm<transB = 1>(x, w, b)", {"w": half(32, 128), "b": half(32, seed=1)}),
    ],
)
def test_a_long_fp16_sum_is_widened_and_its_weight_is_not(rewriting, nodes, weights):
    graph = layer(nodes, **weights)
    rewriting("wide_sums", graph, removes=["Gemm"], tolerance=1e-3)
    (matmul,) = (node for node in graph.nodes if node.op == "MatMul")
    assert all(walk.is_dtype(each, np.float32) for each in matmul.inputs)
    assert walk.producer(matmul.inputs[1], "Cast").inputs[0].values.dtype == np.float16


def test_a_weight_that_two_layers_share_is_transposed_once_for_each(rewriting):
    nodes = "a = Gemm<transB = 1>(x, w) b = Gemm(a, w) y = Gemm<transB = 1>(b, w)"
    text = f"(float16[batch, 128] x) => (float16[batch, 128] y) {{ {nodes} }}"
    rewriting("wide_sums", graphs.graph(text, w=half(128, 128)), removes=["Gemm"], tolerance=1e-3)


@pytest.mark.parametrize(
    "graph",
    [
        layer("y = MatMul(x, w)", width=64, w=half(64, 32)),
        layer("y = Gemm<alpha = 2.0>(x, w)", w=half(128, 32)),
    ],
)
def test_short_sums_and_scaled_gemms_are_left(graph):
    assert_untouched("wide_sums", graph)


def quantized(dtype, largest):
    """Two matmuls that share an input, and whose sums of 8-bit products pass fp16's range."""
    text = """(float16[batch, 64] x) => (float16[batch, 64] y) {
        q = QuantizeLinear(x, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis = 1>(codes, scales, zeros)
        v = DequantizeLinear<axis = 1>(others, scales, zeros)
        a = MatMul(d, w)
        b = MatMul(d, v)
        y = Mul(a, b)
    }"""
    codes = np.clip(normal(2, 64, 64, scale=largest / 2), -largest, largest).astype(dtype)
    return graphs.graph(
        text,
        scale=np.float16(2 / largest),
        zero=np.zeros((), dtype),
        codes=codes[0],
        others=codes[1],
        scales=np.linspace(0.2, 0.3, 64).astype(np.float16) / np.float16(largest),
        zeros=np.zeros(64, dtype),
    )


def test_8_bit_matmuls_get_fp32_scales_and_still_share_their_input(rewriting):
    graph = quantized(np.int8, 127)
    rewriting("wide_scales", graph, tolerance=2e-3)
    assert (ops(graph)["QuantizeLinear"], ops(graph)["DequantizeLinear"]) == (1, 3)
    scales = (node.inputs[1] for node in graph.nodes if node.op.endswith("uantizeLinear"))
    assert all(walk.is_dtype(each, np.float32) for each in scales)


def test_8_bit_matmuls_get_no_casts_for_their_sums():
    assert not apply("wide_sums", quantized(np.int8, 127)).changes


def test_layers_with_one_input_stay_on_fp16_kernels_after_the_cleanup(rewriting):
    text = """(float16[n, 128] x) => (float16[n, 128] y) {
        z = Tanh(x) q = MatMul(z, wq) k = MatMul(z, wk) y = Max(q, k)
    }"""
    weights = {f"w{n}": normal(128, 128, seed=ord(n), scale=0.1, dtype=np.float16) for n in "qk"}
    rewriting("wide_sums", net := graphs.graph(text, **weights), tolerance=2e-3)
    apply("cleanup", net)
    assert not rewriting.blockers(net, context_for(net))
    assert plan_program.matmul_dtypes((rewriting.folder / "graph.plan").read_bytes()) == {"half"}
