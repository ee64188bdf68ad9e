import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graphs import graph, normal, ops
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session

COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]


def resize(channels=8, sides="5, 6", scales=(2, 3), coordinates="half_pixel", dtype="float16"):
    return graph(
        f"""({dtype}[n, {channels}, {sides}] x) => ({dtype}[n, {channels}, ?, ?] y) {{
            y = Resize<mode="linear", coordinate_transformation_mode="{coordinates}">(x, , scales)
        }}""",
        scales=np.array([1, 1, *scales], np.float32),
    )


def head(mode="linear", channels=8):
    """Two levels of a pyramid, brought to one size and mixed."""
    return graph(
        f"""(float16[n, 8, 4, 4] coarse, float16[n, 16, 8, 8] fine) => (float16[n, ?, 8, 8] y) {{
            rows = Shape<end=2>(coarse)  sizes = Concat<axis=0>(rows, sides)
            up = Resize<mode="{mode}">(coarse, , , sizes)
            own_rows = Shape<end=2>(fine)  own_sizes = Concat<axis=0>(own_rows, sides)
            same = Resize<mode="{mode}">(fine, , , own_sizes)
            both = Concat<axis=1>(up, same)
            y = Conv(both, w, b)
        }}""",
        sides=np.array([8, 8]),
        w=normal(channels, 24, 1, 1, scale=0.2, dtype=np.float16),
        b=normal(channels, dtype=np.float16),
    )


@pytest.mark.parametrize("channels", [8, 3])
def test_bilinear_upsampling_at_dynamic_sizes(rewriting, channels):
    rewriting("fast_upsampling", resize(channels, "h, w"), removes=["Resize"], tolerance=2e-3)


@given(
    sides=st.tuples(st.integers(2, 9), st.integers(2, 9)),
    scales=st.tuples(*[st.sampled_from([1.5, 2, 2.7, 4])] * 2),
    coordinates=st.sampled_from(COORDINATES),
    channels=st.sampled_from([3, 8]),
)
def test_any_scale_and_alignment_keeps_the_function(sides, scales, coordinates, channels):
    net = resize(channels, f"{sides[0]}, {sides[1]}", scales, coordinates)
    inputs = {"x": normal(2, channels, *sides)}
    expected = Session(emulated(net))(inputs)["y"]
    assert apply("fast_upsampling", net).changes
    np.testing.assert_allclose(Session(emulated(net))(inputs)["y"], expected, atol=6e-3)


@pytest.mark.parametrize(("mode", "resizes"), [("linear", 0), ("nearest", 1)])
def test_a_head_mixes_its_channels_before_it_upsamples(rewriting, mode, resizes):
    rewriting("fast_upsampling", net := head(mode), tolerance=2e-3)
    sides = sorted(node.inputs[0].shape[2] for node in net.nodes if node.op == "Conv")
    assert (sides, ops(net)["Resize"]) == ([4, 8], resizes)


def test_a_convolution_that_adds_channels_stays_behind():
    report = apply("fast_upsampling", net := head("nearest", channels=16))
    assert ops(net)["Conv"] == 1 and "more channels" in str(report.declined)


def test_leaves_what_would_not_gain():
    assert_untouched("fast_upsampling", resize(dtype="float"))
    assert_untouched("fast_upsampling", resize(scales=(0.5, 0.5)))
    assert_untouched("fast_upsampling", resize(sides="300, 8"), because="more than 256")
