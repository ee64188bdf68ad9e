import pytest

from support.graphs import graph, in_a_branch, ints, normal
from support.rewriting import assert_untouched

WEIGHTS = {"gain": normal(4), "shift": normal(4, seed=1), "size": ints(3, 6)}


@pytest.mark.parametrize(
    ("op", "nodes"),
    [
        (
            "LayerNormalization",
            "a, mean, b = LayerNormalization(x, gain) c = Add(a, mean) r = Mul(c, b)",
        ),
        ("CenterCropPad", "r = CenterCropPad<axes=[1, 2]>(x, size)"),
        (
            "SoftmaxCrossEntropyLoss",
            """t = ArgMax<axis=1, keepdims=0>(x)
            loss = SoftmaxCrossEntropyLoss(x, t) r = Add(x, loss)""",
        ),
    ],
)
def test_inlines_what_the_parser_rejects_even_in_a_branch(rewriting, op, nodes):
    net = graph(in_a_branch("float[n, m, 4] x", "float[?, ?, ?]", nodes), **WEIGHTS)
    rewriting("inline_functions", net, removes=[op])


@pytest.mark.parametrize(("call", "opset"), [("Gelu(x)", 20), ("RMSNormalization(x, gain)", 23)])
def test_inlines_only_for_a_target_that_needs_it(rewriting, call, opset):
    net = graph(f"(float[n, 4] x) => (float[n, 4] y) {{ y = {call} }}", opset, **WEIGHTS)
    assert_untouched("inline_functions", net)
    rewriting("inline_functions", net, removes=[call.partition("(")[0]], target="tensorrt-8.6")


def test_a_window_keeps_its_attributes(rewriting):
    text = """(float[n] x) => (float[n] y) {
        shape = Shape(x) size = Squeeze(shape)
        window = HannWindow<periodic=0>(size) y = Add(x, window) }"""
    rewriting("inline_functions", graph(text), removes=["HannWindow"])
