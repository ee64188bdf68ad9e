import re

import pytest

from support.graphs import graph, ints
from support.rewriting import assert_untouched, context_for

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
def test_no_kernel_both_slices_and_reduces(rewriting, nodes, width):
    def kernels():
        return re.findall(
            rb"name=__myl_\w*Slic\w*Maxr", (rewriting.folder / "graph.plan").read_bytes()
        )

    net = largest(nodes, width)
    assert not rewriting.blockers(net, context_for(net)) and kernels()
    rewriting("first_slice", net)
    assert not kernels()


@pytest.mark.parametrize(
    "nodes",
    ["s = Softmax(x)", f"{FIRST} s = Relu(first)", "k = Slice(x, one, two, last) s = Sub(x, k)"],
)
def test_leaves_other_reductions(nodes):
    assert_untouched("first_slice", largest(nodes, 40))
