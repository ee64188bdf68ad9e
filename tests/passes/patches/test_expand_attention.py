import pytest

from support.graphs import graph
from support.rewriting import assert_untouched

HEADS = "float[n, 4, m, 8] q, float[n, 2, m, 8] k, float[n, 2, m, 8] v"
PACKED = "float[n, m, 16] q, float[n, m, 16] k, float[n, m, 16] v"


@pytest.mark.parametrize(
    ("inputs", "call", "output"),
    [
        (HEADS, "Attention<is_causal=1, softcap=2.0>(q, k, v)", "n, 4, m, 8"),
        (f"{HEADS}, float[m, m] mask", "Attention<scale=0.2>(q, k, v, mask)", "n, 4, m, 8"),
        (PACKED, "Attention<q_num_heads=2, kv_num_heads=2>(q, k, v)", "n, m, 16"),
    ],
)
def test_expands(rewriting, inputs, call, output):
    net = graph(f"({inputs}) => (float[{output}] y) {{ y = {call} }}", 23)
    rewriting("expand_attention", net, removes=["Attention"])


def test_a_cache_goes_through_the_function_body(rewriting):
    text = f"""({HEADS}, float[n, 2, p, 8] old) => (float[n, 4, m, 8] y, float[n, 2, ?, 8] keys)
        {{ y, keys, values = Attention(q, k, v, "", old, old) }}"""
    assert_untouched("expand_attention", graph(text, 23))
    rewriting("inline_functions", graph(text, 23), removes=["Attention"])
