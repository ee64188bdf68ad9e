import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from support.graphs import graph, normal
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session


def transposed(kernel, strides, dtype=np.float16, group=1, **attrs):
    name, rank = "float16" if dtype == np.float16 else "float", len(kernel)
    settings = "".join(f", {key}={list(value)}" for key, value in attrs.items())
    return graph(
        f"""({name}[n, 8, {", ".join("abc"[:rank])}] x) => ({name}[n, ?{", ?" * rank}] y) {{
            y = ConvTranspose<strides={list(strides)}, group={group}{settings}>(x, w, bias)
        }}""",
        w=normal(8, 6 // group, *kernel, scale=0.2, dtype=dtype),
        bias=normal(6, dtype=dtype),
    )


@pytest.mark.parametrize(
    ("kernel", "stride", "pad", "rank"), [(2, 2, 0, 3), (4, 2, 1, 2), (16, 8, 4, 1), (3, 2, 1, 2)]
)
def test_the_usual_upsampling_layers(rewriting, kernel, stride, pad, rank):
    net = transposed([kernel] * rank, [stride] * rank, pads=[pad] * 2 * rank)
    rewriting("subpixels", net, removes=["ConvTranspose"], tolerance=2e-3)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 5), min_size=1, max_size=3))
def test_any_kernel_stride_and_padding_keeps_the_function(axes):
    kernel, strides, before, after, extra = np.transpose(axes)
    kernel, strides = kernel + 1, strides + 1
    assume(strides.max() > 1 and (3 * strides + kernel - before - after > 0).all())
    assume(len(axes) == 3 or (kernel > strides).any())
    pads, extra = [*before.tolist(), *after.tolist()], (extra % strides).tolist()
    net = transposed(kernel.tolist(), strides.tolist(), pads=pads, output_padding=extra)
    inputs = {"x": normal(2, 8, *[4, 5, 6][: len(axes)])}
    expected = Session(emulated(net))(inputs)["y"]
    assert apply("subpixels", net).changes
    np.testing.assert_allclose(Session(emulated(net))(inputs)["y"], expected, 2e-3, 2e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"strides": [1, 1]},
        {"kernel": [2, 2]},
        {"group": 2},
        {"dilations": [2, 2]},
        {"dtype": np.float32},
    ],
)
def test_leaves_other_layers(change):
    assert_untouched("subpixels", transposed(**{"kernel": [4, 4], "strides": [2, 2]} | change))


def shuffle(mode="CRD", outputs=""):
    text = f"""(float16[n, 8, a, b] x) => (float16[n, 3, ?, ?] y{outputs}) {{
        deep = Conv<pads=[1, 1, 1, 1]>(x, w, bias)
        y = DepthToSpace<blocksize=2, mode="{mode}">(deep)
    }}"""
    return graph(text, w=normal(12, 8, 3, 3, dtype=np.float16), bias=normal(12, dtype=np.float16))


def test_a_pixel_shuffle_after_a_convolution(rewriting):
    rewriting("subpixels", shuffle(), removes=["DepthToSpace"])


def test_leaves_a_shuffle_that_is_in_order_or_whose_input_is_needed():
    assert_untouched("subpixels", shuffle("DCR"))
    assert_untouched("subpixels", shuffle(outputs=", float16[n, 12, a, b] deep"))
