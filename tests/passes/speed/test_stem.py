import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graphs import graph, normal, ops
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session


def stem(kernel, stride, pads, size="32, 48", channels=3, dtype=np.float16):
    name = "float16" if dtype == np.float16 else "float"
    return graph(
        f"""({name}[n, {channels}, {size}] x) => ({name}[n, 8, ?, ?] y) {{
            y = Conv<strides=[{stride}, {stride}], pads={list(pads)}>(x, w, b)
        }}""",
        w=normal(8, channels, *kernel, scale=0.1, dtype=dtype),
        b=normal(8, dtype=dtype),
    )


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(7, 2, 3), (16, 16, 0), (6, 2, 2)])
def test_the_usual_stems(rewriting, kernel, stride, pad):
    net = stem([kernel] * 2, stride, [pad] * 4)
    rewriting("deepen_stem", net, tolerance=1e-3)
    assert ops(net)["SpaceToDepth"] == 1


def test_dynamic_sizes_need_a_step(rewriting):
    span = {"min": 8, "opt": 16, "max": 32}
    net = stem([7, 7], 2, [3] * 4, "side, side")
    assert_untouched("deepen_stem", net, because="multiple of the stride", dims={"side": span})
    rewriting("deepen_stem", net, tolerance=1e-3, dims={"side": span | {"step": 4}})


@given(
    kernel=st.tuples(st.integers(4, 9), st.integers(4, 9)),
    stride=st.sampled_from([2, 4, 8]),
    pads=st.tuples(*[st.integers(0, 3)] * 4),
    channels=st.integers(1, 4),
)
def test_any_kernel_and_padding_keeps_the_function(kernel, stride, pads, channels):
    net = stem(kernel, stride, pads, channels=channels)
    inputs = {"x": normal(2, channels, 32, 48)}
    expected = Session(emulated(net))(inputs)["y"]
    report = apply("deepen_stem", net)
    assert report.changes or report.declined
    np.testing.assert_allclose(Session(emulated(net))(inputs)["y"], expected, 1e-3, 1e-5)


@pytest.mark.parametrize(
    "change", [{"kernel": [3, 3]}, {"stride": 1}, {"channels": 8}, {"dtype": np.float32}], ids=str
)
def test_leaves_other_convolutions(change):
    usual = {"kernel": [7, 7], "stride": 2, "pads": [1] * 4}
    assert_untouched("deepen_stem", stem(**usual | change))


@pytest.mark.parametrize(("frames", "stride"), [(1, 1), (3, 2)])
def test_a_video_stem(rewriting, frames, stride):
    text = f"""(float16[n, 3, 6, 16, 24] x) => (float16[n, 8, ?, ?, ?] y) {{
        y = Conv<strides=[{stride}, 2, 2], pads=[1, 3, 3, 0, 3, 3]>(x, w)
    }}"""
    net = graph(text, w=normal(8, 3, frames, 7, 7, scale=0.1, dtype=np.float16))
    rewriting("deepen_stem", net, tolerance=1e-3)
