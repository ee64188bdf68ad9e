import numpy as np
import pytest

from support.graphs import graph, normal, ops
from support.rewriting import assert_untouched


def mixer(sides="4, 6", dtype="float16", flat=(0, 8, -1)):
    """A convolution, a layer on its pixels as tokens, and a 1x1 convolution."""
    kind = np.float16 if dtype == "float16" else np.float32
    return graph(
        f"""({dtype}[n, 8, {sides}] x) => ({dtype}[n, 8, {sides}] y) {{
            image = Conv<pads=[1, 1, 1, 1]>(x, wide)
            flat = Reshape(image, flat_sizes)
            tokens = Transpose<perm=[0, 2, 1]>(flat)
            mixed = MatMul(tokens, linear)
            back = Transpose<perm=[0, 2, 1]>(mixed)
            sizes = Shape(x)
            pixels = Reshape<allowzero=1>(back, sizes)
            y = Conv(pixels, point, bias)
        }}""",
        flat_sizes=np.array(flat),
        wide=normal(8, 8, 3, 3, scale=0.1, dtype=kind),
        linear=normal(8, 8, scale=0.3, dtype=kind),
        point=normal(8, 8, 1, 1, scale=0.3, dtype=kind),
        bias=normal(8, dtype=kind),
    )


@pytest.mark.parametrize("sides", ["4, 6", "h, w"])
def test_pixels_become_tokens_with_their_channels_last(rewriting, sides):
    rewriting("channels_last", net := mixer(sides), tolerance=2e-3)
    orders = [node.attrs["perm"] for node in net.nodes if node.op == "Transpose"]
    assert (orders, ops(net)["Conv"]) == ([[0, 2, 3, 1], [0, 3, 1, 2]], 1)


def test_leaves_fp32():
    assert_untouched("channels_last", mixer(dtype="float"))


def test_leaves_a_reshape_that_mixes_rows():
    assert_untouched("channels_last", mixer(flat=(1, 8, -1)))
