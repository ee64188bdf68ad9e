import pytest

from support.graphs import graph, in_a_branch, ints
from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace, spec_of

HALVES = """(float[n, 6] x) => (y) {
    shape = Shape(x) half = Div(shape, two) target = Concat<axis=0>(half, two)
    y = Reshape(x, target) }"""


def trace(net, **sizes):
    return Trace.of(net, [spec_of(tensor) for tensor in net.inputs], sizes)


def test_follows_shape_arithmetic():
    net = graph(HALVES, two=ints(2, 1))
    assert trace(net, n=8).shape(net.outputs[0]) == (4, 6, 2, 1)


def test_names_the_node_that_cannot_take_a_size():
    with pytest.raises(ShapeMismatch, match="does not reshape") as caught:
        trace(graph(HALVES, two=ints(2, 1)), n=7)
    assert caught.value.node.op == "Reshape"


def test_knows_the_result_of_an_if_whose_branches_agree():
    net = graph(in_a_branch("float[n] x", "float[?]", "r = Concat<axis=0>(x, x)"))
    assert trace(net, n=4).shape(net.outputs[0]) == (8,)


def test_a_size_that_depends_on_data_is_unknown():
    net = graph("(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }")
    assert trace(net, n=4).shape(net.outputs[0]) is None
