"""onnxruntime runs its own ops, and so is the reference for how they are written out."""

import numpy as np
import pytest

from support.graphs import graph, normal

RNG = np.random.default_rng(0)
WEIGHTS = {
    "b": normal(8),
    "gain": normal(8, seed=1),
    "w": normal(8, 8) / 3,
    "qkv": normal(8, 24) / 3,
    "qkv_bias": normal(24),
    "table": normal(9, 8),
    "cos": normal(9, 2, seed=2),
    "sin": normal(9, 2, seed=3),
    "first": np.array([2]),
    "packed": RNG.integers(0, 256, (8, 1, 8), np.uint8),
    "zeros": RNG.integers(0, 16, 8, np.uint8),
    "kernel": normal(2, 1, 3, 3),
    "one": np.array([1]),
}
MS = "com.microsoft."
FORMS = {
    "gelus": f"a = {MS}BiasGelu(x, b) c = {MS}FastGelu(a, b) d = {MS}Gelu(c) y = {MS}QuickGelu(d)",
    "skip": f"a, , , s = {MS}SkipLayerNormalization(x, x, gain, b, b) y = Add(a, s)",
    "rms": f"""a = {MS}SkipSimplifiedLayerNormalization(x, x, gain, b)
        y = SimplifiedLayerNormalization(a, gain)""",
    "product": f"s = {MS}FusedMatMul<transB=1, alpha=0.5>(x, x) y = MatMul(s, x)",
    "packed": f"y = {MS}MatMulNBits<K=8, N=8, bits=4, block_size=16>(x, packed, gain, zeros)",
    "convolution": f"""image = Unsqueeze(x, one)
        maps = {MS}FusedConv<activation="Clip", activation_params=[0.0, 1.0], pads=[1, 1, 1, 1]>
            (image, kernel)
        y = ReduceMax<axes=[1], keepdims=0>(maps)""",
    "bert": f"""e, lengths = {MS}EmbedLayerNormalization(ids, , table, table, , gain, b, mask)
        a = Add(e, x) y = {MS}Attention<num_heads=2>(a, qkv, qkv_bias, lengths)""",
    "causal": f"y = {MS}Attention<num_heads=2, unidirectional=1>(x, qkv, qkv_bias)",
    "heads": f"k = MatMul(x, w) y = {MS}MultiHeadAttention<num_heads=2>(x, k, x, qkv_bias, mask)",
    "rotary": f"y = {MS}RotaryEmbedding(x, first, cos, sin)",
    "partly rotary": f"""places = Cast<to=7>(ids)
        y = {MS}RotaryEmbedding<interleaved=1, num_heads=1, rotary_embedding_dim=4>
            (x, places, cos, sin)""",
}


@pytest.mark.parametrize("form", FORMS)
def test_equals_onnxruntimes_own(rewriting, form):
    net = graph(
        f"""(float[n, s, 8] x, int32[n, s] ids, int32[n, s] mask) => (float[n, s, 8] y)
        {{ {FORMS[form]} }}""",
        17,
        **WEIGHTS,
    )
    rewriting("unfuse", net, ranges={"ids": (0, 9), "mask": (0, 2)}, tolerance=1e-4)
    assert not any(node.domain for node in net.nodes)
