from support.graphs import graph, normal
from support.rewriting import assert_untouched


def test_positions_times_frequencies_become_a_mul(rewriting):
    text = "(float[length, 1] x) => (float[length, 8] y) { y = MatMul(x, w) }"
    rewriting("outer_products", graph(text, w=normal(1, 8)), removes=["MatMul"])


def test_a_product_that_sums_stays():
    text = "(float[length, 2] x) => (float[length, 8] y) { y = MatMul(x, w) }"
    assert_untouched("outer_products", graph(text, w=normal(2, 8)))
