"""Of two neighbours on a heatmap that nearly tie, either may be the peak."""

import numpy as np
import pytest

from support import graphs
from support.judging import cases_of, problems
from trtbuild.accuracy.cpu.session import Session

PEAKS = """(float[1, 1, 200] x) => (float[1, 1, 3] scores, int64[1, 1, 3] places) {
    pooled = MaxPool<kernel_shape=[5], pads=[2, 2]>(x)
    is_peak = Equal(x, pooled)
    peaks = Where(is_peak, x, zero)
    scores, places = TopK(peaks, three)
}"""


def heatmap(neighbour):
    x = np.random.default_rng(0).uniform(0.1, 0.3, (1, 1, 200)).astype(np.float32)
    x[0, 0, [20, 21, 90, 150]] = 0.9, neighbour, 0.7, 0.5
    return {"x": x}


@pytest.mark.parametrize(("neighbour", "is_tie"), [(0.8999, True), (0.8, False)])
def test_a_peak_may_move_only_to_a_neighbour_that_nearly_ties(neighbour, is_tie):
    graph = graphs.graph(PEAKS, zero=np.float32(0), three=graphs.ints(3))
    (case,) = cases_of(graph, heatmap(neighbour))
    assert (not problems(case, **Session(graph)(heatmap(0.9001)))) == is_tie
