import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graphs import graph, normal
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session


def layer(channels, filters, kernel=(3, 3), pads=(1, 1, 1, 1), group=1):
    text = f"""(float16[n, {channels // 2}, a, b] x) => (float16[n, {filters}, ?, ?] y) {{
        other = Relu(x)
        both = Concat<axis=1>(x, other)
        y = Conv<pads={list(pads)}, group={group}>(both, w, bias)
    }}"""
    weight = normal(filters, channels // group, *kernel, scale=0.1, dtype=np.float16)
    return graph(text, w=weight, bias=normal(filters, dtype=np.float16))


@pytest.mark.parametrize(
    ("channels", "filters", "group", "change"),
    [(34, 16, 1, "aligned"), (64, 3, 1, "as a matmul"), (32, 64, 8, "as one")],
)
def test_each_rewrite(rewriting, channels, filters, group, change):
    report = rewriting("channel_counts", layer(channels, filters, group=group), tolerance=2e-3)
    assert change in report.changes[0]


@given(st.tuples(st.integers(2, 4), st.integers(1, 4)), st.tuples(*[st.integers(0, 3)] * 4))
def test_few_filters_keep_the_function_for_any_kernel_and_padding(kernel, pads):
    net, inputs = layer(32, 2, kernel, pads), {"x": normal(2, 16, 5, 6)}
    expected = Session(emulated(net))(inputs)["y"]
    assert apply("channel_counts", net).changes
    np.testing.assert_allclose(Session(emulated(net))(inputs)["y"], expected, 3e-3, 3e-3)


@pytest.mark.parametrize(
    ("channels", "filters", "group"), [(32, 16, 1), (6, 3, 1), (32, 32, 32), (256, 256, 64)]
)
def test_leaves_other_convolutions(channels, filters, group):
    assert_untouched("channel_counts", layer(channels, filters, group=group))
