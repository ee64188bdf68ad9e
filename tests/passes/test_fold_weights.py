from support.graphs import graph, normal, ops
from support.rewriting import assert_untouched

NORMALIZED = "c = Conv(x, w) y = BatchNormalization(c, gain, shift, mean, variance)"
WEIGHTS = {
    "w": normal(40, 3, 3, 3),
    "variance": abs(normal(40)) + 0.5,
    **{name: normal(40, seed=seed) for seed, name in enumerate(["gain", "shift", "mean"], 1)},
}


def test_folds_a_chain_on_a_large_weight(rewriting):
    text = """(float[n, 64] x) => (float[n, 32] y) {
        wide = Cast<to=1>(w) turned = Transpose(wide) y = MatMul(x, turned) }"""
    net = graph(text, w=normal(32, 64, dtype="float16"))
    rewriting("fold_weights", net, tolerance=1e-5)
    assert ops(net) == {"MatMul": 1}


def test_folds_batch_normalization(rewriting):
    text = f"(float[n, 3, 5, 5] x) => (float[n, 40, 3, 3] y) {{ {NORMALIZED} }}"
    rewriting("fold_weights", graph(text, **WEIGHTS), removes=["BatchNormalization"])


def test_keeps_a_convolution_that_has_another_user():
    text = f"""(float[n, 3, 5, 5] x) => (float[n, 40, 3, 3] z) {{ {NORMALIZED} z = Add(y, c) }}"""
    assert_untouched("fold_weights", graph(text, **WEIGHTS))


def test_keeps_a_broadcast_that_would_grow_the_file():
    text = "(float[64, 64] x) => (float[64, 64] y) { outer = Mul(a, b) y = Add(x, outer) }"
    assert_untouched("fold_weights", graph(text, a=normal(64, 1), b=normal(1, 64)))
