import pytest

from support.graphs import graph, in_a_branch
from support.rewriting import assert_untouched

DIMS = {"h": [7, 8, 12], "w": [6, 9, 11]}


def pool(call, outputs="float[?, ?, ?, ?] y"):
    return graph(f"(float[n, 2, h, w] x) => ({outputs}) {{ {call} }}", opset=22)


@pytest.mark.parametrize(
    "call",
    [
        "MaxPool<kernel_shape=[2, 3], dilations=[2, 2], strides=[2, 1], pads=[1, 0, 1, 2]>",
        "MaxPool<kernel_shape=[2, 2], strides=[2, 3], pads=[1, 1, 1, 1], ceil_mode=1>",
        "AveragePool<kernel_shape=[2, 2], strides=[3, 3], pads=[1, 0, 1, 0], ceil_mode=1>",
        "AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1,"
        " count_include_pad=1>",
        'AveragePool<kernel_shape=[2, 2], dilations=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER">',
        'AveragePool<kernel_shape=[2, 3], dilations=[3, 1], auto_pad="SAME_UPPER">',
        'AveragePool<kernel_shape=[2, 2], dilations=[2, 2], strides=[2, 1], auto_pad="VALID">',
        "LpPool<kernel_shape=[2, 2], p=3, pads=[1, 0, 0, 1]>",
    ],
)
def test_pools(rewriting, call):
    rewriting("pooling", pool(f"y = {call}(x)"), dims=DIMS)


@pytest.mark.parametrize(
    "attributes", ["", ", storage_order=1", ", pads=[1, 1, 0, 0], ceil_mode=1"]
)
def test_gives_the_indices_of_maxima(rewriting, attributes):
    call = f"y, i = MaxPool<kernel_shape=[3, 2], strides=[2, 2]{attributes}>(x)"
    net = pool(call, "float[?, ?, ?, ?] y, int64[?, ?, ?, ?] i")
    rewriting("pooling", net, removes=["MaxPool"], dims=DIMS)


def test_unpools_inside_a_branch(rewriting):
    nodes = """v, i = MaxPool<kernel_shape=[2], strides=[2]>(x)
        size = Shape(x)
        r = MaxUnpool<kernel_shape=[2], strides=[2]>(v, i, size)"""
    net = graph(in_a_branch("float[n, 2, w] x", "float[n, 2, w]", nodes))
    rewriting("pooling", net, removes=["MaxPool", "MaxUnpool"], dims=DIMS)


def test_leaves_a_ceil_mode_that_tensorrt_gets_right():
    call = "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)"
    assert_untouched("pooling", pool(call), dims=DIMS)
