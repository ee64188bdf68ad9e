import pytest

from support.graphs import graph, ints, ops
from support.rewriting import assert_untouched


def topk(k, attributes="", size=6000):
    text = f"""(float[n, {size}] x) => (float[n, {k}] y, int64[n, {k}] i)
        {{ y, i = TopK<axis=1{attributes}>(x, k) }}"""
    return graph(text, k=ints(k))


@pytest.mark.parametrize("largest", [0, 1])
def test_takes_a_large_k_in_rounds(rewriting, largest):
    rewriting("topk", topk(4000, f", largest={largest}"))


def test_sorts_a_dynamic_axis_with_infinities_in_it(rewriting):
    text = """(float[m] x) => (float[m] y, int64[m] i) {
        positive = Relu(x)
        logs = Log(positive)
        k = Shape(x)
        y, order = TopK(logs, k)
        i = Identity(order)
    }"""
    rewriting("topk", graph(text), dims={"m": [5, 100, 5000]})


def test_sorts_only_what_is_sliced(rewriting):
    text = """(float[n, m] x) => (float[n, ?] y) {
        k = Shape<start=1>(x)
        all, order = TopK(x, k)
        y = Slice(all, start, end, axis)
    }"""
    net = graph(text, start=ints(0), end=ints(100), axis=ints(1))
    rewriting("topk", net, dims={"m": [50, 200, 9000]})
    assert ops(net)["TopK"] == 1


def test_leaves_the_largest_k_that_builds():
    assert_untouched("topk", topk(3840))


def test_declines_too_many_rounds():
    assert_untouched("topk", topk(300_000, size=400_000), because="K is over")
