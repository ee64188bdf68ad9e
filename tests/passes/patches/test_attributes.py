import numpy as np
import pytest

from support.graphs import graph, ints, normal


def test_trilu_names_its_triangle(rewriting):
    net = graph("(float[n, m] x) => (float[n, m] y) { y = Trilu(x) }")
    rewriting("attributes", net)
    assert net.nodes[0].attrs == {"upper": 1}


def test_a_slice_gets_its_steps(rewriting):
    text = "(float[2, 4, 5] x) => (float[2, 2, 5] y) { y = Slice(x, one, three, one) }"
    rewriting("attributes", graph(text, one=ints(1), three=ints(3)))


def test_a_loop_gets_a_condition(rewriting):
    text = """(float[n] x) => (float[n] y) {
        y = Loop(trips, "", x) <body = step (int64 i, bool go, float[n] v) => (bool on, float[n] w)
            { on = Identity(go) w = Tanh(v) }>
    }"""
    rewriting("attributes", graph(text, trips=np.int64(3)))


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_batch_first(rewriting, op, gates):
    text = f"""(float[n, m, 3] x) => (float[n, m, 1, 4] y, float[n, 1, 4] last)
        {{ y, last = {op}<hidden_size=4, layout=1>(x, w, r) }}"""
    net = graph(text, w=normal(1, 4 * gates, 3), r=normal(1, 4 * gates, 4, seed=1))
    rewriting("attributes", net)
    assert not any("layout" in node.attrs for node in net.nodes)


def test_mean_variance_normalization_names_its_axes(rewriting):
    text = "(float[2, 3, 4, 4] x) => (float[2, 3, 4, 4] y) { y = MeanVarianceNormalization(x) }"
    rewriting("attributes", graph(text, 18))
