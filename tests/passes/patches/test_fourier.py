import numpy as np
import pytest

from support.graphs import graph, normal
from support.rewriting import assert_untouched

CONSTANTS = {"first": np.int64(1), "six": np.int64(6), "eight": np.int64(8), "hop": np.int64(3)}


@pytest.mark.parametrize(
    ("parts", "call"),
    [
        (1, "DFT(x)"),
        (1, 'DFT<onesided=1>(x, "", first)'),
        (2, "DFT<inverse=1>(x, six, first)"),
        (2, "DFT<inverse=1, onesided=1>(x, eight)"),
        (2, 'DFT<inverse=1, onesided=1>(x, "", first)'),
    ],
)
def test_dft(rewriting, parts, call):
    net = graph(
        f"(float[n, m, 5, {parts}] x) => (float[?, ?, ?, ?] y) {{ y = {call} }}", **CONSTANTS
    )
    rewriting("fourier", net, removes=["DFT"], dims={"m": [3, 4, 9]})


@pytest.mark.parametrize("opset", [17, 20])
def test_stft_of_a_dynamic_length(rewriting, opset):
    text = "(float[n, m, 1] x) => (float[n, ?, 5, 2] y) { y = STFT(x, hop, window, eight) }"
    net = graph(text, opset, window=normal(8), **CONSTANTS)
    rewriting("fourier", net, removes=["STFT", "DFT"], dims={"m": [8, 20, 33]})


def test_declines_a_basis_past_the_bound():
    net = graph("(float[1, m, 1] x) => (float[1, m, 2] y) { y = DFT(x) }")
    assert_untouched("fourier", net, because="the bound is", dims={"m": [8, 16, 100_000]})
