import numpy as np
import pytest

from support.graphs import graph, ints, normal, ops
from support.rewriting import assert_untouched

WINDOW = "<kernel_shape=[3, 3], strides=[2, 2]>"
HEADS = "c = Conv(x, w) r = Reshape(c, heads) q = Transpose<perm=[0, 1, 3, 2]>(r)"


def pooled(nodes):
    text = f"(float[2, 64, 20, 20] x) => (float[?, ?, ?, ?] y) {{ c = Conv(x, w) {nodes} }}"
    pads = {"after": ints(0, 0, 0, 0, 0, 0, 1, 1), "around": ints(0, 0, 1, 1, 0, 0, 1, 1)}
    return graph(
        text,
        w=normal(64, 64, 1, 1, scale=0.1),
        one=np.float32(1),
        k=normal(64, 64, 3, 3, scale=0.04),
        **pads,
    )


def attention(nodes, keys=1, dtype=np.float16):
    kind = "float16" if dtype is np.float16 else "float"
    inputs = f"{kind}[1, 512, 16, 16] x, {kind}[1, {keys}, 64, 256] k"
    return graph(
        f"({inputs}) => ({kind}[1, 8, 256, 256] y) {{ {HEADS} {nodes} }}",
        w=normal(512, 512, 1, 1, scale=0.04, dtype=dtype),
        heads=ints(-1, 8, 64, 256),
        scale=dtype(0.35),
    )


@pytest.mark.parametrize(
    "nodes",
    [
        f"p = Pad(c, after) y = AveragePool{WINDOW}(p)",
        f"r = Relu(c) p = Pad(r, after) y = MaxPool{WINDOW}(p)",
        f"p = Pad(c, around) y = MaxPool{WINDOW}(p)",
        f"j = Concat<axis=1>(c, x) p = Pad(j, after) y = AveragePool{WINDOW}(p)",
        "p = Pad(c, after, one) y = Conv<strides=[2, 2]>(p, k)",
        "p = Pad(c, after) y = ConvTranspose<strides=[2, 2]>(p, k)",
    ],
)
def test_a_convolution_is_copied_before_a_pad(rewriting, nodes):
    net = pooled(nodes)
    rewriting("conv_layouts", net)
    assert ops(net)["ScatterElements"] == 1


@pytest.mark.parametrize(
    "nodes",
    [
        f"p = Pad(x, after) m = MaxPool{WINDOW}(p) y = Conv(m, w)",
        f'p = Pad<mode="edge">(c, after) y = MaxPool{WINDOW}(p)',
        "p = Pad(c, after) y = Conv(p, w)",
    ],
)
def test_other_pads_are_left(nodes):
    assert_untouched("conv_layouts", pooled(nodes))


@pytest.mark.parametrize("nodes", ["y = MatMul(q, k)", "s = Mul(q, scale) y = MatMul(s, k)"])
def test_heads_that_share_their_keys_are_copied(rewriting, nodes):
    net = attention(nodes)
    rewriting("conv_layouts", net)
    assert ops(net)["ScatterElements"] == 1


@pytest.mark.parametrize("changes", [{"keys": 8}, {"dtype": np.float32}])
def test_other_attention_is_left(changes):
    assert_untouched("conv_layouts", attention("y = MatMul(q, k)", **changes))
