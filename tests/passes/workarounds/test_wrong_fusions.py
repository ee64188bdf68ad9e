import re

import pytest

from support.graphs import graph, ints, normal, ops
from support.rewriting import apply, assert_untouched, context_for

FIRST = "first = Slice(x, zero, one, last)"


def largest(nodes, width=4):
    text = f"(float[2, 3, {width}] x) => (float y) {{ {nodes} y = ReduceMax<keepdims=0>(s) }}"
    return graph(text, zero=ints(0), one=ints(1), two=ints(2), last=ints(-1))


@pytest.mark.parametrize(
    ("nodes", "width"),
    [
        ("s = Softmax(x)", 4),
        ("p = Softmax(x) s = Sqrt(p)", 2),
        ("e = Exp(x) total = ReduceSum(e, last) s = Div(e, total)", 3),
        (f"{FIRST} s = Sub(x, first)", 40),
    ],
)
def test_no_kernel_both_computes_with_a_slice_and_reduces(rewriting, nodes, width):
    def kernels():
        return re.findall(
            rb"name=__myl_\w*Slic\w*(?:Sub|Div)\w*Maxr",
            (rewriting.folder / "graph.plan").read_bytes(),
        )

    net = largest(nodes, width)
    assert not rewriting.blockers(net, context_for(net)) and kernels()
    rewriting("wrong_fusions", net)
    assert not kernels()


@pytest.mark.parametrize(
    "nodes",
    ["s = Softmax(x)", f"{FIRST} s = Relu(first)", "k = Slice(x, one, two, last) s = Sub(x, k)"],
)
def test_leaves_other_reductions(nodes):
    assert_untouched("wrong_fusions", largest(nodes, 40))


def test_random_numbers_get_a_kernel_of_their_own(rewriting):
    def fused():
        return re.findall(rb"name=__myl_Rand\w*Add", (rewriting.folder / "graph.plan").read_bytes())

    net = graph(
        "(float[4, 8] x) => (float[4, 8] y) { r = RandomUniform<shape=[4, 1]>() y = Add(x, r) }"
    )
    assert not rewriting.blockers(net, context_for(net)) and fused()
    assert apply("wrong_fusions", net).changes and not apply("wrong_fusions", net).changes
    assert not rewriting.blockers(net, context_for(net)) and not fused()


def router(scores, batch="batch"):
    text = f"""(float[{batch}, sequence, 8] x) => (float[n, 2] weights, int64[n, 2] experts) {{
        tokens = Reshape(x, rows) {scores} weights, experts = TopK(s, two) }}"""
    return graph(text, rows=ints(-1, 8), two=ints(2), w=normal(8, 4))


@pytest.mark.parametrize(
    "scores", ["s = Gemm(tokens, w)", "logits = MatMul(tokens, w) s = Softmax(logits)"]
)
def test_a_router_reads_a_copy_of_the_flattened_tokens(rewriting, scores):
    rewriting("wrong_fusions", net := router(scores))
    assert ops(net)["ScatterElements"] == 1


def test_leaves_tokens_that_have_only_one_order_or_are_not_routed():
    assert_untouched("wrong_fusions", router("s = Gemm(tokens, w)", batch=1))
    assert_untouched("wrong_fusions", router("s = Transpose(tokens)"))
