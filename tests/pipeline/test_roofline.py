"""Each layer's time is set against what its arithmetic and memory traffic need."""

import numpy as np
import pytest

from support.graphs import graph, normal
from trtbuild.engine.peaks import Peaks
from trtbuild.engine.worker.timing import ProfiledLayer
from trtbuild.graph.sizes.shapes import Trace, spec_of
from trtbuild.pipeline.optimize.roofline import Roofline
from trtbuild.records.graph import Origin
from trtbuild.records.latency import Timing, TorchTiming
from trtbuild.report.latency import latency_rows

NET = """(float16[n, 500] x) => (float16[n, 500] y) {
    [dense] h = MatMul(x, w)
    [flip] t = Transpose(h)
    [scores] s = MatMul(h, t)
    [weights] p = Softmax(s)
    [values] v = MatMul(p, h)
    [relu] y = Relu(v)
}"""
PEAKS = Peaks(flops=1e12, bandwidth=1e10)


def ranked(*layers):
    net = graph(NET, w=normal(500, 500, dtype=np.float16))
    trace = Trace.of(net, [spec_of(net.inputs[0])], {"n": 2000})
    profiled = [
        ProfiledLayer(name=f"layer {index}", nodes=nodes.split(), dtype=dtype, ms=ms)
        for index, (nodes, dtype, ms) in enumerate(layers)
    ]
    return Roofline(net, trace, PEAKS, {"dense": Origin(module="head")}).ranked(profiled)


@pytest.mark.parametrize(
    ("nodes", "dtype", "ms", "least", "reason"),
    [
        ("dense", "Half", 1.5, 1, "near the limit of arithmetic"),
        ("dense", "Half", 4, 1, "a slow kernel: 25% of the tensor cores' rate"),
        ("dense", "Half", 50, 1, "probably off the tensor cores"),
        ("dense", "Float", 4, 2, "multiplies in TF32"),
        ("relu", "Half", 2, 0.4, "20% of the memory bandwidth"),
        ("weights", "Half", 2, 1.6, "attention is not fused"),
        ("scores weights values", "Half", 9, 8, "near the limit"),
        ("flip", "Half", 1, 0, "a copy"),
        ("", "Half", 1, 0, "a copy"),
    ],
)
def test_the_least_time_and_the_reason(nodes, dtype, ms, least, reason):
    (layer,) = ranked((nodes, dtype, ms))
    assert layer.least_ms == pytest.approx(least) and reason in layer.reason


def test_layers_are_ranked_by_time_lost_and_a_matmul_counts_once():
    layers = ranked(("dense", "Half", 1.2), ("dense", "Half", 0.5), ("relu", "Half", 0.7))
    assert [round(each.lost_ms, 1) for each in layers] == [0.5, 0.3, 0.2]
    assert (layers[0].modules, layers[0].reason) == (("head",), "a copy")


def test_the_summary_shows_the_layers_and_why_torch_did_not_compile():
    figures = dict.fromkeys(("median_ms", "p99_ms", "per_second", "first_run_ms", "runs"), 2)
    peer = TorchTiming(dtype="float16", eager_ms=5, compile_error="no C compiler")
    layers = ranked(("dense", "Half", 4))
    timing = Timing(sizes={}, plan_profile=0, device_memory=0, layers=layers, torch=peer, **figures)
    rows = dict(latency_rows([timing]))
    assert "2.50x as fast" in rows["torch"] and "failed: no C compiler" in rows["torch"]
    assert rows["layer"].startswith("3.000 of 4.000 ms lost  head: ")
