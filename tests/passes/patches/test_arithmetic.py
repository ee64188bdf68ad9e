import numpy as np
import onnx
import pytest

from support.graphs import graph, ints, normal
from support.rewriting import assert_untouched

WEIGHTS = {"axis": np.int64(1), "axes": ints(1), "v": normal(3), "ones": np.ones(3, np.float32)}


@pytest.mark.parametrize(
    ("nodes", "output", "opset"),
    [
        ("y = CumProd(x, axis)", "n, m, 3, 3", 26),
        ("y = CumProd<reverse=1, exclusive=1>(x, axis)", "n, m, 3, 3", 26),
        ("y = Mod(x, v)", "n, m, 3, 3", 28),
        ("y = Expm1(x)", "n, m, 3, 3", 29),
        ("size = Abs(x) y = Log1p(size)", "n, m, 3, 3", 29),
        ("y = Det(x)", "n, m", 20),
        ("y = MatMul(v, x)", "n, m, 3", 20),
        ("flat = Reshape(x, all) y = Softmax(flat)", "?", 20),
        ("b = Greater(x, v) any = ReduceMax(b, axes) y = Cast<to=1>(any)", "n, 1, 3, 3", 20),
        ("i = Cast<to=6>(x) r = Relu(i) p = MatMul(r, i) y = Cast<to=1>(p)", "n, m, 3, 3", 20),
        (
            "t = Transpose<perm=[0, 2, 1, 3]>(x)"
            " y, mean, spread = BatchNormalization<training_mode=1>(t, v, v, zeros, ones)",
            "n, 3, m, 3",
            20,
        ),
    ],
)
def test_rewrites(rewriting, nodes, output, opset):
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"needs an onnx with opset {opset}")
    text = f"(float[n, m, 3, 3] x) => (float[{output}] y) {{ {nodes} }}"
    rewriting(
        "arithmetic", graph(text, opset, all=ints(-1), zeros=np.zeros(3, np.float32), **WEIGHTS)
    )


def test_declines_a_large_determinant():
    net = graph("(float[n, 9, 9] x) => (float[n] y) { y = Det(x) }")
    assert_untouched("arithmetic", net, because="more than 5 rows")
