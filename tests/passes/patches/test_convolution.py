import pytest

from support.graphs import graph, ints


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
