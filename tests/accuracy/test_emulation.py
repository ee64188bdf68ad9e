import ml_dtypes
import numpy as np
import pytest

from support import graphs
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io.skeleton import Skeleton

NARROW = [("float16", 10, np.float16), ("bfloat16", 16, ml_dtypes.bfloat16)]


def run(graph, **inputs):
    session = Session(emulated(graph))
    assert session.runtime == "onnxruntime"
    return session(inputs)["y"]


@pytest.mark.parametrize(("name", "code", "dtype"), NARROW)
def test_every_result_is_rounded_as_real_arithmetic_rounds_it(name, code, dtype):
    text = f"""(float[n] x) => (float[n] y) {{
        a = Cast<to = {code}>(x)
        b = Mul(a, a)
        c = Add(b, k)
        d = Sub(c, k)
        y = Cast<to = 1>(d)
    }}"""
    x, k = graphs.normal(500), np.array(100, dtype)
    expected = (x.astype(dtype) * x.astype(dtype) + k - k).astype(np.float32)
    assert np.abs(expected - x * x).max() > 0.02
    np.testing.assert_array_equal(run(graphs.graph(text, k=k), x=x), expected)


def test_an_overflow_between_two_ops_shows():
    text = "(float16[n] x) => (float16[n] y) { a = Mul(x, x)\n y = Sqrt(a) }"
    assert run(graphs.graph(text), x=np.float32([3, 300, 1e-5])).tolist() == [3, np.inf, 0]


def test_a_convolution_is_rounded_before_the_next_one():
    text = """(float16[1, 16, 4, 4] x) => (float16[1, 16, 4, 4] y) {
        a = Conv(x, up)
        b = Relu(a)
        y = Conv(b, down)
    }"""
    up, down = (np.full((16, 16, 1, 1), value, np.float16) for value in (6e3, 1e-4))
    assert np.isinf(run(graphs.graph(text, up=up, down=down), x=np.ones((1, 16, 4, 4)))).all()


def test_the_body_of_an_if_is_rounded():
    text = """(float16[n] x, bool c) => (float16[n] y) {
        y = If(c) <
            then_branch = t () => (float16[n] r) { a = Mul(x, x)\n r = Sqrt(a) },
            else_branch = e () => (float16[n] s) { s = Neg(x) }>
    }"""
    assert run(graphs.graph(text), x=np.float32([300]), c=np.array(True)).tolist() == [np.inf]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (np.int8, [0, 2, 2, 17, 127, -128]),
        (ml_dtypes.float8_e4m3fn, [0.5, 1.5, 2.5, 16, 448, -448]),
    ],
)
def test_quantizing_rounds_to_even_and_saturates(dtype, expected):
    text = """(float16[n] x) => (float16[n] y) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }"""
    graph = graphs.graph(text, scale=np.float16(1), zero=np.zeros((), dtype))
    assert run(graph, x=np.float32([0.5, 1.5, 2.5, 17, 900, -900])).tolist() == expected


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("activation", ["Relu(x)", "Clip(x, low, high)"])
def test_an_activation_ahead_of_a_q_is_not_optimized_away(dtype, activation):
    text = f"""(float[n] x) => (float[n] y) {{
        a = {activation}
        q = QuantizeLinear(a, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }}"""
    bounds = {"low": np.float32(0), "high": np.float32(6)}
    graph = graphs.graph(text, scale=np.float32(0.5), zero=np.zeros((), dtype), **bounds)
    assert run(graph, x=np.float32([-2, 2])).tolist() == [0, 2]


def test_int8_matmuls_are_summed_without_saturating():
    text = """(float16[1, 64] x) => (float16[1, 2] y) {
        q = QuantizeLinear(x, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis = 1>(codes, scales)
        y = MatMul(d, w)
    }"""
    graph = graphs.graph(
        text,
        scale=np.float16(1),
        zero=np.int8(0),
        codes=np.full((64, 2), 127, np.int8),
        scales=np.float16([2**-10, 2**-11]),
    )
    exact = 64 * 127 * 127 * np.array([[2**-10, 2**-11]])
    np.testing.assert_allclose(run(graph, x=np.full((1, 64), 127)), exact, rtol=1e-3)


def test_an_integer_matmul_is_exact_on_every_cpu():
    text = "(uint8[1, 64] x) => (int32[1, 2] y) { y = MatMulInteger(x, w) }"
    graph = graphs.graph(text, w=np.full((64, 2), 127, np.int8))
    assert run(graph, x=np.full((1, 64), 255)).tolist() == [[64 * 255 * 127] * 2]


def test_a_pad_of_zeros_is_not_made_part_of_a_max_pool():
    text = "(float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { p = Pad(x, around) "
    net = graphs.graph(
        text + "y = MaxPool<kernel_shape=[3, 3]>(p) }", around=np.array([0, 0, 1, 1] * 2)
    )
    assert not Session(net)({"x": -np.ones((1, 1, 2, 2))})["y"].any()


def test_weights_too_large_to_copy_are_fed_with_the_same_result(monkeypatch):
    graph, inputs = Skeleton(graphs.dense(64), {}).to_graph(), {"x": graphs.normal(2, 64)}
    copied = Session(graph)
    monkeypatch.setattr("trtbuild.accuracy.cpu.session._MOST_COPIED", 0)
    fed = Session(graph)
    assert (fed.runtime, list(fed._fed_weights)) == ("onnxruntime", ["w1", "w2"])
    np.testing.assert_allclose(fed(inputs)["y"], copied(inputs)["y"], atol=1e-4)
