import pytest

from support.graphs import graph, ints
from support.rewriting import assert_untouched


def pooled(node, side=56):
    text = f"(float16[n, 8, {side}, {side}] x) => (y) {{ positive = Abs(x) y = {node} }}"
    return graph(text, pixels=ints(-1, -2), rows=ints(2))


@pytest.mark.parametrize(
    "node", ["GlobalAveragePool(positive)", "ReduceMean<keepdims=0>(positive, pixels)"]
)
def test_a_large_map_is_averaged_in_two_steps(rewriting, node):
    rewriting("global_pooling", pooled(node), tolerance=1e-3)


def test_leaves_small_maps_and_other_axes():
    assert_untouched("global_pooling", pooled("GlobalAveragePool(positive)", 7))
    assert_untouched("global_pooling", pooled("ReduceMean(positive, rows)"))
