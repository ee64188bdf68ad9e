import pytest

from support.graphs import graph, normal, ops
from support.rewriting import assert_untouched

SHRINKS = {"n": [1, 2, 4], "side": [4, 16, 32]}


def pyramid(kernel=3):
    attributes = f"strides=[2, 2], pads={[kernel // 2] * 4}"
    return graph(
        f"""(float[n, 8, side, side] x) => (float[n, 8, ?, ?] y) {{
            half = Conv<{attributes}>(x, w)
            y = Conv<{attributes}>(half, w)
        }}""",
        w=normal(8, 8, kernel, kernel),
    )


def test_only_the_convolution_that_reaches_one_pixel_is_widened(rewriting):
    net = pyramid()
    rewriting("single_pixel", net, dims=SHRINKS)
    assert ops(net) == {"Conv": 2, "Slice": 1}


@pytest.mark.parametrize("dims", [{"n": [2, 2, 4]}, {"side": [8, 16, 32]}, {"side": 4}], ids=str)
def test_leaves_one_that_never_or_always_has_one_pixel(dims):
    assert_untouched("single_pixel", pyramid(), dims=SHRINKS | dims)


def test_leaves_a_pointwise_convolution():
    assert_untouched("single_pixel", pyramid(kernel=1), dims=SHRINKS)
