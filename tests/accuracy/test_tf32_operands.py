import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import graphs
from support.graphs import normal
from trtbuild.accuracy.cpu.emulation import emulated_plan
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.cpu.tf32_operands import with_tf32_operands

PRODUCT = "(float[1, 1] x) => (float[1, 1] y) { y = MatMul(x, w) }"


def product(x, w, *, tf32=True):
    graph = graphs.graph(PRODUCT, w=np.float32([[w]]))
    return Session(emulated_plan(graph, tf32=tf32))({"x": np.float32([[x]])})["y"].item()


@given(st.floats(1, 2, width=32), st.integers(-60, 60))
def test_each_operand_keeps_the_digits_of_fp16_at_any_scale(mantissa, exponent):
    value, nearest = mantissa * 2.0**exponent, float(np.float16(mantissa))
    for found in (product(value, 1), product(1, value)):
        found /= 2.0**exponent
        # At a tie, either neighbour will do.
        assert found == np.float16(found) and abs(found - mantissa) == abs(nearest - mantissa)
    assert product(value, 1, tf32=False) == value


@pytest.mark.parametrize("value", [float(np.finfo(np.float32).min), np.inf])
def test_a_mask_value_is_left_as_it_is(value):
    assert product(value, 1) == product(1, value) == value


def test_a_depthwise_convolution_uses_no_tensor_core():
    text = "(float[1, 4, 5] x) => (float[1, 4, 3] y) { y = Conv<group = 4>(x, w) }"
    graph = graphs.graph(text, w=normal(4, 1, 3))
    assert with_tf32_operands(graph) is graph
