import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graphs import graph, normal
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session


def positions(taps=128, pads=(64, 64), group=2, stride=1, filters=32):
    text = f"""(float16[n, 32, t] x) => (float16[n, {filters}, ?] y) {{
        y = Conv<group={group}, pads={list(pads)}, strides=[{stride}]>(x, w, bias)
    }}"""
    weight = normal(filters, 32 // group, taps, scale=0.05, dtype=np.float16)
    return graph(text, w=weight, bias=normal(filters, dtype=np.float16))


def test_a_convolutional_position_embedding(rewriting):
    rewriting("long_kernels", positions(), removes=["Conv"], tolerance=2e-3, dims={"t": [1, 9, 50]})


@given(st.integers(64, 70), st.tuples(*[st.integers(0, 40)] * 2), st.sampled_from([6, 32]))
def test_any_kernel_and_padding_keeps_the_function(taps, pads, filters):
    net, inputs = positions(taps, pads, filters=filters), {"x": normal(2, 32, 75)}
    expected = Session(emulated(net))(inputs)["y"]
    assert apply("long_kernels", net, dims={"t": [70, 75, 80]}).changes
    np.testing.assert_allclose(Session(emulated(net))(inputs)["y"], expected, 3e-3, 5e-3)


@pytest.mark.parametrize("change", [{"taps": 7}, {"group": 1}, {"group": 32}, {"stride": 2}])
def test_leaves_other_convolutions(change):
    assert_untouched("long_kernels", positions(**change))


def test_declines_a_signal_whose_windows_would_not_fit():
    assert_untouched("long_kernels", positions(), because="bound", dims={"t": [1, 9, 10**7]})
