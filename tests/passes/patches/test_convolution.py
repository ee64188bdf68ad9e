import pytest

from support.graphs import graph, ints, normal
from support.rewriting import assert_untouched


@pytest.mark.parametrize(
    ("columns", "attributes", "image", "block"),
    [
        ("18, 25", "<pads=[1, 1, 1, 1]>", (5, 5), (3, 3)),
        ("8, 6", "<strides=[2, 3], dilations=[2, 1], pads=[0, 1, 1, 0]>", (7, 6), (2, 2)),
        ("6, 3", "<strides=[2]>", (8,), (3,)),
    ],
)
def test_col2im(rewriting, columns, attributes, image, block):
    shape = ", ".join(map(str, image))
    text = (
        f"(float[n, {columns}] x) => (float[n, 2, {shape}] y) {{ y = Col2Im{attributes}(x, i, b) }}"
    )
    rewriting("convolution", graph(text, i=ints(*image), b=ints(*block)), removes=["Col2Im"])


def test_col2im_to_a_dynamic_size(rewriting):
    text = """(float[2, 3, w] x) => (float[2, 1, w] y) {
        size = Shape<start=2>(x)
        y = Col2Im<pads=[1, 1]>(x, size, block)
    }"""
    rewriting("convolution", graph(text, block=ints(3)), removes=["Col2Im"])


def conv1d(then):
    text = f"""(float[n, 8, m] x) => (float[n, 4, ?] y) {{
        a = Conv<pads=[2, 1], strides=[2], dilations=[2], group=2>(x, w, b)
        shape = Shape(a)
        {then}
    }}"""
    weights = {"w": normal(4, 4, 3), "b": normal(4), "gains": normal(1, 4, 1), "two": normal(1)[0]}
    return graph(text, **weights)


@pytest.mark.parametrize(
    "then",
    [
        "y = Sub(a, two)",
        "zeros = ConstantOfShape(shape) y = Add(zeros, a)",
        "twos = Expand(two, shape) y = Add(a, twos)",
        "scaled = Mul(a, gains) y = Add(scaled, two)",
    ],
)
def test_a_number_added_to_a_1d_convolution(rewriting, then):
    rewriting("convolution", conv1d(then))


@pytest.mark.parametrize("then", ["y = Add(a, gains)", "y = Mul(a, two)", "y = Add(a, a)"])
def test_leaves_other_1d_convolutions(then):
    assert_untouched("convolution", conv1d(then))
