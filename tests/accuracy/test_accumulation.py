"""The emulation of a plan has about the error of sums that are rounded to fp16 at every step."""

import numpy as np
import pytest

from support import graphs
from support.graphs import normal
from trtbuild.accuracy.cpu.emulation import emulated, emulated_plan
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.metrics import relative_error


def as_a_tensor_core(x, w):
    total = np.zeros((len(x), w.shape[1]), np.float16)
    for start in range(0, len(w), 16):
        step = slice(start, start + 16)
        total = (total + x[:, step].astype(float) @ w[step].astype(float)).astype(np.float16)
    return total


@pytest.mark.parametrize("terms", [256, 4096])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = MatMul(x, w)",
        "y = Gemm<transB = 1>(x, turned)",
        "a = Unsqueeze(x, axes) b = Conv(a, kernel) y = Squeeze(b, axes)",
    ],
)
def test_the_modelled_error_is_that_of_stepwise_rounding(nodes, terms):
    x, w = normal(64, terms, dtype=np.float16), normal(terms, 64, seed=1, dtype=np.float16)
    text = f"(float16[rows, {terms}] x) => (float16[rows, 64] y) {{ {nodes} }}"
    graph = graphs.graph(text, w=w, turned=w.T.copy(), kernel=w.T[..., None].copy(), axes=[2])
    exact = x.astype(float) @ w.astype(float)
    modelled = relative_error(Session(emulated_plan(graph))({"x": x})["y"], exact)
    assert modelled == pytest.approx(relative_error(as_a_tensor_core(x, w), exact), rel=0.2)


def test_a_dynamic_length_sets_the_error_of_each_call():
    text = "(float16[64, n] a, float16[n, 64] b) => (float16[64, 64] y) { y = MatMul(a, b) }"
    session, errors = Session(emulated_plan(graphs.graph(text))), []
    for terms in (128, 2048):
        a, b = normal(64, terms, dtype=np.float16), normal(terms, 64, seed=1, dtype=np.float16)
        exact = a.astype(float) @ b.astype(float)
        errors.append(relative_error(session({"a": a, "b": b})["y"], exact))
    assert errors[1] / errors[0] == pytest.approx(4, rel=0.2)


def test_fused_attention_keeps_its_function_and_gains_error():
    text = """(float16[1, 2, 512, 32] x, float16[1, 1, 512, 512] m) => (float16[1, 2, 512, 32] y) {
        y = Attention<scale = 0.125>(x, x, x, m)
    }"""
    graph = graphs.graph(text, opset=23)
    feed = {"x": normal(1, 2, 512, 32), "m": np.triu(np.full((1, 1, 512, 512), -1e4), 1)}
    plan, plain = (Session(each(graph))(feed)["y"] for each in (emulated_plan, emulated))
    assert 5e-4 < relative_error(plan, plain) < 3e-3


def test_a_depthwise_convolution_sums_in_fp32():
    text = "(float16[1, 4, 9, 9] x) => (float16[1, 4, 3, 3] y) { y = Conv<group = 4>(x, w) }"
    graph = graphs.graph(text, w=normal(4, 1, 7, 7, dtype=np.float16))
    plan, plain = (Session(f(graph))({"x": normal(1, 4, 9, 9)}) for f in (emulated_plan, emulated))
    assert np.array_equal(plan["y"], plain["y"])
