import numpy as np
import pytest

from support.graphs import graph, normal, ops
from support.rewriting import apply, assert_untouched

SQUEEZE_IF_ONE = """(float[n, 3] x) => (float[n, 3] y) {
    shape = Shape(x)
    size = Gather(shape, zero)
    is_one = Equal(size, one)
    y = If(is_one) <
        then_branch = a () => (p) { p = Squeeze(x, axes) },
        else_branch = b () => (q) { q = Relu(x) }>
}"""
CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "axes": np.array([0])}


def on_a_size(test, **constants):
    text = f"""(float[h, w] x) => (float[h, w] y) {{
        height = Shape<end=1>(x)
        width = Shape<start=1>(x)
        {test}
        y = If(c) <then_branch = a () => (p) {{ p = Neg(x) }},
                   else_branch = b () => (q) {{ q = Relu(x) }}>
    }}"""
    return graph(text, **{name: np.array([value]) for name, value in constants.items()})


def test_takes_the_branch_that_the_profile_decides(rewriting):
    rewriting("branches", graph(SQUEEZE_IF_ONE, **CONSTANTS), removes=["If", "Squeeze"])


def test_leaves_an_if_that_goes_both_ways():
    assert_untouched("branches", graph(SQUEEZE_IF_ONE, **CONSTANTS), dims={"n": [1, 2, 4]})


@pytest.mark.parametrize(
    "test",
    [
        "c = Equal(height, k)",
        "r = Mod(height, k) c = Equal(r, zero)",
        "c = Less(height, width)",
        "a = Greater(height, k) b = Less(height, m) c = And(a, b)",
        "d = Sub(height, k) e = Mul(d, d) c = Greater(e, zero)",
        "part = Slice(x, k, m) s = Shape<end=1>(part) t = Add(s, k) c = Equal(t, height)",
    ],
)
def test_sees_a_change_between_the_checked_sizes(test):
    assert_untouched(
        "branches", on_a_size(test, k=37, m=40, zero=0), dims={"h": [8, 16, 64], "w": [9, 30, 70]}
    )


def test_a_step_decides_a_remainder():
    net = on_a_size("r = Mod(height, k) c = Equal(r, zero)", k=8, zero=0)
    apply("branches", net, dims={"h": {"min": 8, "opt": 16, "max": 64, "step": 8}})
    assert ops(net) == {"Neg": 1}


def test_proves_a_condition_on_a_size_that_layers_computed():
    test = """a = Unsqueeze(x, zero) b = MaxPool<kernel_shape=[3], strides=[2]>(a)
        s = Shape<start=2>(b) c = Less(s, width)"""
    net = on_a_size(test, zero=0)
    apply("branches", net, dims={"w": [3, 16000, 480000]})
    assert ops(net) == {"Neg": 1}


def test_keeps_both_sides_of_what_is_too_large_to_prove():
    net = on_a_size("area = Mul(height, width) c = Equal(area, k)", k=1009 * 1013)
    assert_untouched("branches", net, dims={"h": [1, 8, 9999], "w": [1, 8, 9999]})


def test_a_branch_that_fits_no_size_of_the_profile_is_dropped():
    text = """(float[n, 6] x, bool narrow) => (float[n, 2] y) {
        y = If(narrow) <then_branch = a () => (p) { p = MatMul(x, short) },
                        else_branch = b () => (q) { q = MatMul(x, long) }>
    }"""
    net = graph(text, short=normal(3, 2), long=normal(6, 2))
    assert "only branch that can run" in apply("branches", net).changes
    assert [list(node.inputs[1].shape) for node in net.nodes if node.op == "MatMul"] == [[6, 2]]


def test_works_inside_a_loop(rewriting):
    text = """(float[n, 3] x) => (float[n, 3] y) {
        y = Loop(trips, yes, x) <body = step (int64 i, bool go, float[?, 3] v) => (bool on, w) {
            on = Identity(go)
            shape = Shape(v)
            size = Gather(shape, zero)
            is_one = Equal(size, one)
            w = If(is_one) <then_branch = a () => (p) { p = Neg(v) },
                            else_branch = b () => (q) { q = Tanh(v) }>
        }>
    }"""
    net = graph(text, trips=np.int64(3), yes=np.array(True), **CONSTANTS)
    rewriting("branches", net, removes=["If", "Neg"])


def test_names_the_axes_of_a_squeeze(rewriting):
    rewriting("branches", graph("(float[n, 1, 3, 1] x) => (float[n, 3] y) { y = Squeeze(x) }"))


def test_declines_a_squeeze_whose_rank_varies():
    net = graph("(float[n, 1, 3] x) => (y) { y = Squeeze(x) }")
    assert_untouched("branches", net, because="only a part of the profiles", dims={"n": [1, 2, 4]})
