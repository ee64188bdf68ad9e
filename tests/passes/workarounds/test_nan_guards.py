import numpy as np

from support.graphs import graph, normal
from support.rewriting import assert_untouched, context_for

INPUTS = "float16[1, 2, 8, 32] q, float16[1, 2, 32, 8] k, float16[1, 2, 8, 32] v"


def attention(source="Softmax"):
    text = f"""({INPUTS}) => (float16[1, 2, 8, 32] y) {{
        s = MatMul(q, k) wide = Cast<to=1>(s) masked = Add(wide, mask) p = {source}(masked)
        is_nan = IsNaN(p) guarded = Where(is_nan, zero, p)
        narrow = Cast<to=10>(guarded) y = MatMul(narrow, v) }}"""
    mask = normal(8, 8)
    mask[0] = -np.inf  # The first query sees no key.
    return graph(text, mask=mask, zero=np.float32(0))


def test_a_guard_in_fp32_between_fp16_matmuls_builds(rewriting):
    net = attention()
    assert rewriting.blockers(net, context_for(net))
    rewriting("nan_guards", net, tolerance=0.01)


def test_other_guards_are_left():
    assert_untouched("nan_guards", attention("Sigmoid"))
