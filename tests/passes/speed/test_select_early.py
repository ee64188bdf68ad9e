import numpy as np
import pytest

from support.graphs import graph, normal
from support.rewriting import assert_untouched


def classifier(index=0, axis=1, mixing="Relu(x)", also=""):
    return graph(
        f"""(float[n, 5, 8] x) => (float[?, ?] y {also}) {{
            mixed = {mixing}
            placed = Add(mixed, positions)
            normed = LayerNormalization(placed, gain)
            wide = MatMul(normed, w)
            sum = Add(wide, placed)
            y = Gather<axis={axis}>(sum, index)
        }}""",
        positions=normal(1, 5, 8),
        gain=normal(8),
        w=normal(8, 8),
        index=np.int64(index),
    )


@pytest.mark.parametrize("index", [0, 3, -1])
@pytest.mark.parametrize("mixing", ["Relu(x)", "Softmax<axis=1>(x)"])
def test_the_product_runs_on_one_token(rewriting, index, mixing):
    net = classifier(index, mixing=mixing)
    rewriting("select_early", net)
    (product,) = [node for node in net.nodes if node.op == "MatMul"]
    assert list(product.outputs[0].shape) == ["n", 1, 8]


def test_leaves_tokens_that_are_an_output_too():
    assert_untouched("select_early", classifier(also=", float[n, 5, 8] wide"))


def test_leaves_a_selection_of_features():
    assert_untouched("select_early", classifier(axis=2))
