import itertools
import re

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from support.graphs import graph, ints, normal
from trtbuild.accuracy.cpu.session import RunFailed, Session
from trtbuild.graph.sizes.shapes import spec_of
from trtbuild.graph.sizes.sweep import Sweep
from trtbuild.recipe.schema.model import Span

HEIGHTS, WIDTHS = range(9, 14), range(12, 19, 3)
PROFILE = {"h": Span(min=9, opt=9, max=13), "w": Span(min=12, opt=12, max=18, step=3)}
CONSTANTS = {
    **{f"i{n}": ints(n) for n in range(4)},
    **{f"m{n}": ints(-n) for n in (1, 2, 7)},
    "first": ints(-(2**63)),
    "last": ints(2**63 - 1),
    "zero": np.int64(0),
    "two": np.int64(2),
    "kernel": normal(1, 1, 3, 2),
    "pads": ints(0, 0, 1, 0, 0, 0, 2, 3),
    "scales": np.float32([1, 1, 1.5, 0.75]),
    "row": ints(0, 0, 1, -1),
    "times": ints(1, 1, 2, 3),
    "two_rows": ints(1, 1, 2, 1),
}
# Each makes Y of X, both [1, 1, height, width]. Other capitals are its own tensors.
STEPS = [
    "Y = Conv<strides=[2, 1], pads=[1, 0, 0, 2], dilations=[1, 2]>(X, kernel)",
    'Y = Conv<strides=[2, 3], auto_pad="SAME_UPPER">(X, kernel)',
    "Y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 0]>(X, kernel)",
    "Y = MaxPool<kernel_shape=[2, 3], strides=[2, 3], pads=[1, 1, 1, 1], ceil_mode=1>(X)",
    "Y = AveragePool<kernel_shape=[3, 2], strides=[2, 2]>(X)",
    "Y = Pad(X, pads)",
    "Y = Slice(X, i1, last, i2, i2)",
    "Y = Slice(X, m7, m1, m1)",
    "Y = Slice(X, m2, first, i3, m2)",
    'Y = Resize(X, "", scales)',
    'A = Shape(X) B = Mul(A, times) Y = Resize(X, "", "", B)',
    "Y = Reshape(X, row)",
    "A = Flatten<axis=2>(X) B = Concat<axis=0>(i0, i1) Y = Unsqueeze(A, B)",
    "Y = Tile(X, times)",
    "Y = Concat<axis=-1>(X, X)",
    "A, Y = Split<axis=2, num_outputs=2>(X)",
    "A = Transpose<perm=[0, 1, 3, 2]>(X) Y = MatMul(A, X)",
    "A = Shape<start=3>(X) B = Div(A, i2) Y, C = TopK(X, B)",
    "A = Size(X) B = Range(zero, A, two) C = Cast<to=1>(B) Y = Expand(C, two_rows)",
    "A = Shape(X) B = ReduceProd(A) C = Concat<axis=0>(i1, i1, B, m1) Y = Reshape(X, C)",
    "A = Shape(X) B = ConstantOfShape(A) C = ReduceSum(X, i2) Y = Add(B, C)",
]


def chain(steps):
    nodes = []
    for index, step in enumerate(steps):
        names = {"X": f"t{index}", "Y": f"t{index + 1}", **{c: f"{c}{index}" for c in "ABC"}}
        nodes.append(re.sub(r"\b[ABCXY]\b", lambda found, names=names: names[found[0]], step))
    return graph(f"(float[1, 1, h, w] t0) => (t{len(steps)}) {{ {' '.join(nodes)} }}", **CONSTANTS)


def assert_sizes_are_those_of_every_run(steps):
    net = chain(steps)
    sweep, session = Sweep.over(net, [spec_of(net.inputs[0])], PROFILE), Session(net)
    tables = [sweep.tables.get(size, size) for size in sweep.sizes(net.outputs[0])]
    tables = [np.broadcast_to(table, (len(WIDTHS), len(HEIGHTS))) for table in tables]
    for (row, width), (column, height) in itertools.product(enumerate(WIDTHS), enumerate(HEIGHTS)):
        (result,) = session({"t0": normal(1, 1, height, width)}).values()
        assert [table[row, column] for table in tables] == list(result.shape)


@pytest.mark.parametrize("step", STEPS)
def test_each_op(step):
    assert_sizes_are_those_of_every_run([step])


@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=3))
def test_chains_of_ops(steps):
    try:
        Session(chain(steps))({"t0": normal(1, 1, HEIGHTS[0], WIDTHS[0])})
    except RunFailed:
        reject()
    assert_sizes_are_those_of_every_run(steps)
