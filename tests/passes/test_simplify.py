import subprocess
import sys

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.graphs import graph, ints, model, normal, ops
from support.rewriting import apply
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io import files

CONSTANTS = {
    "tiny": np.float32(1e-10),
    "nearly_one": np.float32(1 + 1e-6),
    "gains": normal(3, 1, 1),
    "w1": normal(2, 1, 3, 3),
    "w3": normal(2, 3, 3, 3),
    "i2": ints(2),
    "i3": ints(3),
    "pads": ints(0, 0, 1, 0, 0, 0, 1, 0),
    "swapped": ints(0, 1, 3, 2),
    "after": ints(0, 0, 0, 0, 0, 0, 2, 2),
}


def test_folds_static_shape_arithmetic_and_keeps_large_weights(rewriting):
    text = """(float[n, 64] x) => (float[n, 64] y) {
        shape = Shape(w) rows = Gather(shape, zero) count = Cast<to=1>(rows)
        product = MatMul(x, w) y = Div(product, count) }"""
    rewriting("simplify", graph(text, w=normal(64, 64), zero=ints(0)), removes=["Shape", "Cast"])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(x, tiny)",
        "y = Sub(x, tiny)",
        "y = Mul(x, nearly_one)",
        "y = Div(x, nearly_one)",
        "a = Mul(x, x) b = Add(a, tiny) y = Log(b)",
        "a = ReduceL2(x, i3) b = Add(a, tiny) y = Div(x, b)",
        "a = ReduceSum<keepdims=1>(x, i2) y = ReduceSum<keepdims=0>(a, i3)",
        "a = Pad(x, after) y = AveragePool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(a)",
        'a = Pad(x, pads, "", swapped) y = Conv(a, w1)',
        "a = Mul(x, gains) y = Conv(a, w3)",
    ],
)
def test_runs_only_rules_that_are_identities(nodes):
    text = f"(float[n, 1, 5, 5] x) => (y) {{ {nodes} }}"
    feed = {"x": normal(2, 1, 5, 5) * np.float32([0, 1]).reshape(2, 1, 1, 1)}
    (expected,) = ReferenceEvaluator(model(text, **CONSTANTS)).run(None, feed)
    net = graph(text, **CONSTANTS)
    assert not apply("simplify", net).declined
    tolerance = 3e-7 if nodes.startswith("y") else 1e-4
    np.testing.assert_allclose(Session(net)(feed)["y"], expected, tolerance, strict=True)


@pytest.mark.parametrize("draw", ["RandomNormalLike(x)", "Bernoulli(half)"])
def test_noise_is_neither_folded_nor_merged(draw):
    text = f"(float[4] x) => (float[4] y) {{ a = {draw} b = {draw} y = Sum(a, b, x) }}"
    net = graph(text, half=np.full(4, 0.5, np.float32))
    apply("simplify", net)
    assert ops(net)[draw.partition("(")[0]] == 2


def test_onnxsim_comes_without_torch():
    code = """if True:
        import sys
        from trtbuild.passes.simplify import load_onnxsim
        load_onnxsim()
        sys.exit("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_branch_that_the_recipes_constant_rules_out_is_dropped(project):
    """As in a voice detector for two sampling rates."""
    inner = """{name} () => (float[n, 2] {name}_y) {{
        {name}_k = Constant<value_float = 2.0>()  {name}_j = Constant<value_float = 2.0>()
        {name}_w = Mul(x, {name}_j)  {name}_x = Div({name}_w, {name}_k)
        {name}_y = If(is_long) <
            then_branch = t () => (float[n, 2] a) {{ a = Add({name}_x, {name}_k) }},
            else_branch = e () => (float[n, 2] b) {{ b = Sub({name}_x, {name}_k) }}>
    }}"""
    text = f"""(float[n, 2] x, int64 rate) => (float[n, 2] y) {{
        size = Size(x)  is_long = Greater(size, one)  is_wide = Equal(rate, one)
        y = If(is_wide) <then_branch = {inner.format(name="wide")},
                         else_branch = {inner.format(name="narrow")}>
    }}"""
    keys = {"inputs": {"rate": {"value": 1}}, "profiles": [{"n": [1, 2, 4]}]}
    recipe = project.onnx_recipe(model(text, one=np.int64(1)), **keys)
    project.run("export", recipe)
    assert "If" not in ops(files.load(project.folder / "build/net.onnx"))
