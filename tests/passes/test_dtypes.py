import numpy as np
import pytest

from support.graphs import graph
from support.rewriting import assert_untouched
from trtbuild.graph import walk


def inner_dtypes(net):
    bindings = {tensor.name for tensor in (*net.inputs, *net.outputs)}
    return {str(walk.dtype_of(t)) for t in walk.tensors(net) if t.name not in bindings}


@pytest.mark.parametrize(("dtype", "span"), [("uint8", (0, 256)), ("int8", (-128, 128))])
def test_eight_bits_still_wrap_around(rewriting, dtype, span):
    text = f"""({dtype}[n, 6] a, {dtype}[n, 6] b) => ({dtype}[6, n] y) {{
        product = Mul(a, b) less = Sub(product, a) y = Transpose(less) }}"""
    net = graph(text)
    rewriting("dtypes", net, ranges={"a": span, "b": span})
    assert dtype not in inner_dtypes(net)


def test_float64_inside_a_loop(rewriting):
    text = """(float[n, 3] x) => (float[n, 3] y) {
        wide = Cast<to=11>(x)
        last = Loop(trips, yes, wide) <body = step (int64 i, bool go, double[n, 3] v)
                                                   => (bool on, double[n, 3] w) {
            on = Identity(go)
            low = Min(v, huge)
            w = Mul(low, half)
        }>
        y = Cast<to=1>(last)
    }"""
    constants = {"half": np.float64(0.5), "huge": np.float64(1e300), "yes": np.array(True)}
    net = graph(text, trips=np.int64(3), **constants)
    rewriting("dtypes", net)
    assert "float64" not in inner_dtypes(net)


def test_a_narrowing_cast_drops_the_high_bits(rewriting):
    text = "(int32[n, 9] x) => (int32[n, 9] y) { low = Cast<to=4>(x) y = Cast<to=6>(low) }"
    rewriting("dtypes", graph(text), ranges={"x": (-(10**6), 10**6)})


def test_leaves_an_image_that_is_only_cast():
    assert_untouched("dtypes", graph("(uint8[n] x) => (float[n] y) { y = Cast<to=1>(x) }"))


def test_leaves_a_quantized_pair():
    text = (
        "(float[n] x) => (float[n] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    )
    assert_untouched("dtypes", graph(text, s=np.float32(0.1), z=np.int8(0)))
