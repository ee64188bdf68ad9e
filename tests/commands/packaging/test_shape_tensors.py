"""Triton loads a plan only if its config marks the same shape tensors as TensorRT does."""

from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from support import graphs
from trtbuild.commands.packaging.shape_tensors import shape_inputs

LOOP = """body = step (int64 i, bool go, float[4] a) => (bool more, float[4] b{}) {{
    more = Identity(go) b = Add(a, x) {} }}"""


@pytest.mark.parametrize(
    "body",
    [
        "f = Cast<to=1>(n) y = Mul(x, f)",
        "y = Gather(x, n)",
        "twice = Add(n, n) y = Tile(x, twice)",
        "s = Shape(n) y = Tile(x, s)",
        "y = Slice(x, zero, n, zero)",
        "p = Concat<axis=0>(n, n) y = Pad(x, p)",
        "y, i = TopK(x, n)",
        "k = Squeeze(n, zero) r = Range(start, k, one) y = Cast<to=1>(r)",
        "k = Squeeze(n, zero) y = Loop<" + LOOP.format("", "") + ">(k, yes, x)",
        "k = Squeeze(n, zero) last, rows = Loop<"
        + LOOP.format(", float[4] row", "row = Neg(b)")
        + ">(k, yes, x) y = ReduceSum<keepdims=0>(rows, zero)",
    ],
)
def test_the_shape_tensors_are_the_parsers(body):
    import tensorrt_rtx as trt

    scalars = {"start": np.int64(0), "one": np.int64(1), "yes": np.array(True)}
    text = f"(float[4] x, int64[1] n) => (float[?] y) {{ {body} }}"
    model, logger = graphs.model(text, zero=[0], **scalars), trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(model.SerializeToString())
    expected = {"n"} if network.get_input(1).is_shape_tensor else set()
    assert shape_inputs(gs.import_onnx(model)) == expected


def test_values_that_decide_no_shape_are_a_plain_input(project):
    text = """(float[1, n] x, int64[1] count) => (float[1, n] y) {
        f = Cast<to=1>(count) y = Div(x, f) }"""
    keys = {"inputs": {"count": {"values": ["n"]}}, "profiles": [{"n": [1, 2, 4]}]}
    project.run("build", recipe := project.onnx_recipe(graphs.model(text), **keys))
    project.run("package", recipe, "--triton", "models")
    assert "is_shape_tensor" not in Path("models/net/config.pbtxt").read_text()
