"""The exporter's optimizer changes no result. Its default rules get each of these graphs wrong."""

import numpy as np
import onnx_ir
import pytest
from onnx.reference import ReferenceEvaluator

from support import graphs, modules
from support.graphs import ints, normal
from trtbuild.accuracy.cpu.session import Session
from trtbuild.frontends.torch.exporting.optimizer import optimize
from trtbuild.graph.io import files

CONSTANTS = {
    "tiny": np.float32(1e-10),
    "nearly_one": np.float32(1 + 1e-6),
    "one": np.float32(1),
    "two": np.float32(2),
    "minus_one": np.float32(-1),
    "boxed": np.ones((1, 1, 1), np.float32),
    "rows": ints(0, 1)[:, None],
    **{f"i{n}": ints(n) for n in (0, 1, 2, 5)},
    "back": ints(-7),
}


def optimized(model):
    program = onnx_ir.from_proto(model)
    optimize(program)
    return onnx_ir.to_proto(program)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(x, tiny)",
        "y = Add(tiny, x)",
        "y = Sub(x, tiny)",
        "y = Mul(x, nearly_one)",
        "y = Div(x, nearly_one)",
        "a = Clip(x, minus_one, tiny) y = Clip(a, one, two)",
        'a = Clip(x, "", minus_one) y = Relu(a)',
        "a = Max(x, boxed) y = Min(a, two)",
        "b = Slice(x, i2, i5, i1) a = Slice(x, i0, i2, i1) y = Concat<axis=1>(b, a)",
        'a = Exp(x) y = ScatterND<reduction="add">(x, rows, a)',
        "s = Shape<end=1>(free) d = Add(s, back) y = Abs(d)",
    ],
)
def test_the_result_is_the_same_to_the_bit(nodes):
    model = graphs.model(f"(float[2, 5] x, float[n] free) => (y) {{ {nodes} }}", **CONSTANTS)
    feed = {"x": normal(2, 5) * np.float32([[0], [1]]), "free": normal(3)}
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    (actual,) = ReferenceEvaluator(optimized(model)).run(None, feed)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_reshapes_that_move_elements_stay_around_a_product():
    text = """(float[4, 4] x, float[4, 4] w) => (float[4, 4] y) {
        a = Reshape(x, cube) b = Reshape(w, cube) p = MatMul(a, b) y = Reshape(p, square) }"""
    model = graphs.model(text, cube=ints(4, 2, 2), square=ints(4, 4))
    feed = {"x": normal(4, 4), "w": normal(4, 4, seed=1)}
    expected = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_array_equal(ReferenceEvaluator(optimized(model)).run(None, feed), expected)


@pytest.mark.parametrize("operand", ["x", "half"])
def test_noise_is_neither_folded_nor_merged(operand):
    nodes = f"a = Bernoulli({operand}) b = Bernoulli({operand}) y = Sum(a, b, x)"
    model = graphs.model(f"(float[4] x) => (float[4] y) {{ {nodes} }}", half=np.full(4, 0.5, "f4"))
    assert [node.op_type for node in optimized(model).graph.node].count("Bernoulli") == 2


def test_a_guard_against_zero_reaches_the_final_graph(project):
    body = "return (x.square() + 1e-10).log(), x / (x.std(1, keepdim=True) + 1e-8), x * 1 + 0"
    project.run("export", modules.recipe(project, modules.forward(body)))
    graph = files.load(project.folder / "build" / "net.onnx")
    logarithm, scaled, _ = Session(graph)({"x": np.zeros((2, 4), np.float32)}).values()
    np.testing.assert_allclose(logarithm, np.log(1e-10), rtol=1e-6)
    np.testing.assert_array_equal(scaled, 0)
    assert graphs.ops(graph)["Add"] == 2  # an exact zero still goes
