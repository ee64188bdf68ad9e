import numpy as np
import onnx
import pytest

from support.graphs import graph, ints, model, normal
from support.rewriting import apply, assert_untouched

OLD_JETSON = "tensorrt-8.6"


def test_an_old_graph_keeps_the_meaning_of_its_ops(rewriting):
    text = """(float[n, 3, 4] x) => (float[n, 1, 3, 4] y) {
        soft = Softmax<axis=1>(x) y = Unsqueeze<axes=[1]>(soft) }"""
    net = graph(text, 11)
    rewriting("raise_opset", net)
    assert net.opset == 17


def test_a_plugin_does_not_hold_a_graph_back():
    net = graph("(float[n] x) => (float[n] y) { y = Custom_TRT(x) }", 11)
    apply("raise_opset", net)
    assert (net.opset, net.nodes[0].op, net.nodes[0].domain or "") == (17, "Custom_TRT", "")


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ReduceMean(x, last)",
        "y = ReduceL1<noop_with_empty_axes=1>(x)",
        "a, y = Split<axis=1, num_outputs=2>(x)",
        'y = Pad<mode="edge">(x, pads, "", last)',
        "y = AveragePool<kernel_shape=[2, 2], dilations=[1, 1]>(x)",
        "t = Transpose<perm=[0, 2, 3, 1]>(x) g = Slice(t, first, two, last, one)"
        ' y = GridSample<mode="linear">(x, g)',
    ],
)
def test_moves_down_to_opset_17(rewriting, nodes):
    constants = {
        "last": ints(-1),
        "pads": ints(1, 2),
        "first": ints(0),
        "two": ints(2),
        "one": ints(1),
    }
    net = graph(f"(float[n, m, 4, 4] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", 22, **constants)
    rewriting("lower_opset", net, target=OLD_JETSON, dims={"m": [3, 4, 7]})
    assert net.opset == 17


WRAPS = '(float[n] x) => (float[?] y) { y = Pad<mode="wrap">(x, pads) }'


def test_a_newer_parser_takes_the_graph_as_it_is():
    net = graph("(float[n] x) => (float[n] y) { y = Swish(x) }", 24)
    assert_untouched("lower_opset", net, because="no such op", target="tensorrt-10.3")


def test_export_for_an_old_jetson(project):
    text = """(int64[n, m] ids) => (float[n, 4] y, int64[n] best) {
        rows = Gather(table, ids)
        tail = Slice(rows, one, end, one)
        active = Gelu(tail)
        wide = Resize<mode="nearest", axes=[1]>(active, "", twice)
        y = ReduceMean<keepdims=0>(wide, one)
        best = ArgMax<axis=1, keepdims=0>(y)
    }"""
    constants = {"one": ints(1), "end": ints(2**63 - 1), "twice": np.array([2], np.float32)}
    recipe = project.onnx_recipe(
        model(text, table=normal(9, 4), **constants),
        inputs={"ids": {"range": [0, 9]}},
        profiles=[{"n": [1, 2, 4], "m": [2, 4, 8]}],
        target=OLD_JETSON,
    )
    bindings = project.result("export", recipe)["bindings"]
    assert [t["dtype"] for t in bindings["inputs"] + bindings["outputs"]] == [
        "int32",
        "float32",
        "int32",
    ]
    exported = onnx.load(project.folder / "build" / "net.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert (exported.opset_import[0].version, exported.ir_version) == (17, 8)
    values = [onnx.numpy_helper.to_array(tensor) for tensor in exported.graph.initializer]
    assert max(abs(each).max() for each in values) < 2**31


def test_an_old_jetson_is_refused_what_opset_17_lacks(project):
    recipe = project.onnx_recipe(
        model(WRAPS, pads=ints(1, 1)), profiles=[{"n": [2, 3, 4]}], target=OLD_JETSON
    )
    error = project.error("export", recipe, exits=3)
    assert "reads opset 17 at most" in error
    assert "Pad" in error


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
def test_tensorflows_nearest_resize_is_raised(rewriting, rounding):
    text = f"""(float[1, 1, h, w] x) => (float[1, 1, 7, 16] y) {{
        y = Resize<mode="nearest", nearest_mode="{rounding}",
                   coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, none, sizes)
    }}"""
    rewriting("raise_opset", graph(text, 11, none=np.zeros(0, "f4"), sizes=[1, 1, 7, 16]))


@pytest.mark.parametrize(
    "node",
    [
        "ImageScaler<scale=2.0, bias=[1.0, 2.0]>",
        "Affine<alpha=2.0, beta=1.0>",
        "ScaledTanh<alpha=2.0, beta=0.5>",
        "ParametricSoftplus<alpha=2.0, beta=0.5>",
        "Crop<border=[1, 0, 0, 2]>",
        "MeanVarianceNormalization<across_channels=1>",
    ],
)
def test_an_experimental_op_equals_onnxruntimes(rewriting, node):
    net = graph(f"(float[n, 2, 4, 4] x) => (float[n, 2, ?, ?] y) {{ y = {node}(x) }}", 8)
    rewriting("raise_opset", net)
