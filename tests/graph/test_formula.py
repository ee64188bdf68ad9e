import numpy as np

from support.graphs import graph
from trtbuild.graph import walk
from trtbuild.graph.formula import Formula


def start(opset=20):
    net = graph("(float16[n, 4] x) => (float16[n, 4] y) { y = Neg(x) }", opset)
    return Formula(net, "new"), net.inputs[0]


def test_static_sizes_come_out_as_constants_and_dynamic_ones_as_nodes():
    op, x = start()
    assert walk.integers(op.Mul(op.positions(x, 1), 2)) == [0, 2, 4, 6]
    assert len(op.graph.nodes) == 1
    assert walk.producer(op.positions(x, 0)) is not None


def test_a_plain_number_takes_the_dtype_of_its_fellow_operand():
    op, x = start()
    assert walk.producer(op.Mul(x, 0.5)).inputs[1].dtype == np.float16


def test_axes_go_where_the_opset_wants_them():
    for opset, inputs in ((17, 1), (18, 2)):
        op, x = start(opset)
        mean = op.ReduceMean(x, axes=[1])
        assert (len(walk.producer(mean).inputs), mean.shape) == (inputs, ["n", 1])


def test_stores_neither_a_repeated_value_nor_a_quantized_one():
    op, _ = start()
    assert walk.constant(op.Expand(np.float32(0), [100, 100])) is None
    assert walk.constant(op.QuantizeLinear(np.ones(4, np.float32), 0.5)) is None


def test_a_reshape_by_a_part_with_several_sizes_does_not_get_the_wrong_rank():
    net = graph("(float[n, p, 8] x, int64[4] sizes) => (float[n, p, 8] y) { y = Neg(x) }")
    op, (x, sizes) = Formula(net, "new"), net.inputs
    shape = op.reshape(x, 0, op.slice(sizes, 0, 2, 4), 8).shape
    assert shape is None or len(shape) == 4
