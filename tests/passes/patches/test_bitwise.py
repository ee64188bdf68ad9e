import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from support.graphs import graph, ops
from support.rewriting import apply
from trtbuild.accuracy.cpu.session import Session

DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FUNCTIONS = {
    "BitwiseAnd(a, b)": np.bitwise_and,
    "BitwiseOr(a, b)": np.bitwise_or,
    "BitwiseXor(a, b)": np.bitwise_xor,
    "BitwiseNot(a)": lambda a, b: ~a,
    'BitShift<direction="LEFT">(a, b)': np.left_shift,
    'BitShift<direction="RIGHT">(a, b)': np.right_shift,
}


@pytest.mark.parametrize("call", FUNCTIONS)
@given(dtype=st.sampled_from(DTYPES), data=st.data())
def test_every_bit_is_numpys(call, dtype, data):
    net = graph(f"({dtype}[8] a, {dtype}[8] b) => ({dtype}[8] y) {{ y = {call} }}", 28)
    for name in ("bitwise", "dtypes", "lower_opset"):
        apply(name, net)
    a = data.draw(arrays(dtype, 8))
    b = data.draw(arrays(dtype, 8, elements=st.integers(0, 70) if "Shift" in call else None))
    np.testing.assert_array_equal(Session(net)({"a": a, "b": b})["y"], FUNCTIONS[call](a, b))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_builds(rewriting, dtype):
    text = f"""({dtype}[n, 4] a, {dtype}[4] b) => ({dtype}[n, 4] y) {{
        both = BitwiseAnd(a, b) flipped = BitwiseNot(both) y = BitwiseXor(flipped, a) }}"""
    ranges = dict.fromkeys("ab", (-(2**31), 2**31))
    rewriting("bitwise", graph(text), removes=["BitwiseAnd", "BitwiseXor"], ranges=ranges)


def test_a_mask_of_low_bits_is_one_op(rewriting):
    net = graph("(int32[n] a) => (int32[n] y) { y = BitwiseAnd(a, mask) }", mask=np.int32(15))
    rewriting("bitwise", net, ranges={"a": (-1000, 1000)})
    assert ops(net) == {"Mod": 1}
