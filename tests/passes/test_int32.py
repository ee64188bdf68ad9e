import numpy as np
import pytest

from support.graphs import graph, ints, normal
from support.rewriting import apply, assert_untouched
from trtbuild.errors import ModelError
from trtbuild.graph import walk


def test_narrows_indices_and_clamps_the_end_of_a_slice(rewriting):
    text = """(int32[n] ids) => (float[?, 4] y) {
        wide = Cast<to=7>(ids)
        rows = Gather(table, wide)
        y = Slice(rows, one, end, zero, one)
    }"""
    net = graph(text, table=normal(2, 4), zero=ints(0), one=ints(1), end=ints(2**63 - 1))
    rewriting("int32", net)
    assert not [tensor for tensor in walk.tensors(net) if walk.is_dtype(tensor, np.int64)]


def test_a_constant_narrows_only_where_onnx_allows_it(rewriting):
    text = "(float[n, 4] x) => (float[?] y) { last = Gather<axis=1>(x, k) y = Reshape(last, k) }"
    report = rewriting("int32", graph(text, k=ints(-1)))
    assert "ONNX requires int64 in Reshape" in report.declined[0]


SQUARE = "(int32[n] x) => (float[n] y) { w = Cast<to=7>(x) p = Mul(w, k) y = Cast<to=1>(p) }"


def test_keeps_a_product_that_may_overflow():
    assert_untouched("int32", graph(SQUARE, k=ints(3)), because="may not fit")


def test_refuses_64_bit_arithmetic_for_a_target_without_it():
    with pytest.raises(ModelError, match="computes with 4294967296"):
        apply("int32", graph(SQUARE, k=ints(2**32)), target="tensorrt-8.6")
