import numpy as np
import pytest

from support.graphs import graph, in_a_branch, ops
from support.rewriting import apply, assert_untouched
from trtbuild.passes.patches import scatter

RANGES = {"i": (-3, 3)}
BY_ROWS = """(float[s, 8] x, int64[m, 1] i, float[m, 8] u) => (float[s, 8] y) {
    shape = Shape(u)
    wide = Expand(i, shape)
    y = ScatterElements<reduction="%s">(x, wide, u)
}"""


@pytest.mark.parametrize(
    ("reduction", "dtype"), [("add", "float"), ("mul", "float"), ("max", "int32"), ("min", "float")]
)
def test_scatter_elements(rewriting, reduction, dtype):
    text = f"""({dtype}[n, 3, 4] x, int64[n, m, 2] i, {dtype}[n, m, 2] u) => ({dtype}[n, 3, 4] y)
        {{ y = ScatterElements<axis=-2, reduction="{reduction}">(x, i, u) }}"""
    ranges = RANGES | {"x": (-9, 9), "u": (-9, 9)}
    rewriting("scatter", graph(text), removes=["ScatterElements"], ranges=ranges)


def test_scatter_nd_inside_a_branch(rewriting):
    inputs = "float[3, 4, n] x, int64[m, 2, 2] i, float[m, 2, n] u"
    net = graph(in_a_branch(inputs, "float[3, 4, n]", 'r = ScatterND<reduction="add">(x, i, u)'))
    rewriting("scatter", net, removes=["ScatterND"], ranges=RANGES)


def test_a_large_sum_by_rows_is_a_product(rewriting, monkeypatch):
    monkeypatch.setattr(scatter, "MAX_ELEMENTS", 100)
    net = graph(BY_ROWS % "add")
    rewriting("scatter", net, removes=["ScatterElements"], ranges=RANGES, dims={"s": [3, 4, 6]})
    assert ops(net)["MatMul"] == 1


def test_the_cost_comes_from_the_profiles_max():
    small, large = ({"s": [3, 4, most], "m": [2, 4, most]} for most in (1000, 10_000))
    assert apply("scatter", graph(BY_ROWS % "max"), dims=small).changes
    assert_untouched("scatter", graph(BY_ROWS % "max"), because="800,000,000 elements", dims=large)


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_cache_update(rewriting, mode):
    text = f"""(float[n, 9, 2] x, float[n, m, 2] u, int64[n] i) => (float[n, 9, 2] y)
        {{ y = TensorScatter<mode="{mode}">(x, u, i) }}"""
    ranges = {"i": (0, 5 if mode == "linear" else 9)}
    rewriting("scatter", graph(text, 24), removes=["TensorScatter"], ranges=ranges)


def test_more_indices_than_slots(rewriting):
    net = graph(
        """(float[2, n] x, int64[2, 4] i) => (float[2, n] y) {
            y = ScatterElements<axis=-1>(x, i, ones)
        }""",
        ones=np.ones((2, 4), np.float32),
    )
    rewriting("scatter", net, ranges={"i": (-2, 2)})
