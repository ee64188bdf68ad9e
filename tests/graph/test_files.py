import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from support.graphs import dense, model, normal
from trtbuild.accuracy.cpu.session import Session
from trtbuild.errors import RecipeError
from trtbuild.graph.io import files
from trtbuild.graph.io.outline import read_outline


@pytest.mark.parametrize("limit", [1 << 30, 100], ids=["one file", "weights beside it"])
def test_a_saved_graph_loads_the_same(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(files, "LARGEST_SINGLE_FILE", limit)
    onnx.save(dense(64), tmp_path / "in.onnx", save_as_external_data=True)
    net, inputs = files.load(tmp_path / "in.onnx"), {"x": normal(3, 64)}
    files.save(net, tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert (tmp_path / "out.onnx.data").exists() == (limit == 100)
    again = files.load(tmp_path / "out.onnx")
    np.testing.assert_array_equal(Session(again)(inputs)["y"], Session(net)(inputs)["y"])


def test_an_input_with_a_default_is_a_constant(tmp_path):
    text = "(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    onnx.save(model(text, w=normal(2)), tmp_path / "in.onnx")
    assert [tensor.name for tensor in files.load(tmp_path / "in.onnx").inputs] == ["x"]


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", dense().SerializeToString()[:99]]
)
def test_refuses_a_file_that_is_no_model(tmp_path, content):
    (tmp_path / "in.onnx").write_bytes(content)
    with pytest.raises(RecipeError, match="not a usable ONNX file"):
        files.load(tmp_path / "in.onnx")


@pytest.mark.parametrize("width", [4, 64])
def test_refuses_a_weight_of_an_unknown_type(tmp_path, width):
    net = dense(width)
    net.graph.initializer[0].data_type = 99
    onnx.save(net, tmp_path / "in.onnx")
    with pytest.raises(RecipeError, match="unknown type 99"):
        files.load(tmp_path / "in.onnx")


def test_refuses_a_model_whose_weights_are_missing(tmp_path):
    onnx.save(dense(64), tmp_path / "in.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(RecipeError, match=r"weights\.bin"):
        files.load(tmp_path / "in.onnx")


INNER_WEIGHTS = {
    "attribute": "w = Constant<value = float[2] {1, 2}>() y = Add(x, w)",
    "subgraph": """taken = Constant<value = bool {1}>()
        y = If(taken) <
            then_branch = one () => (float[2] a) <float[2] w = {1, 2}> { a = Add(x, w) },
            else_branch = other () => (float[2] b) { b = Neg(x) }>""",
}


@pytest.mark.parametrize("place", INNER_WEIGHTS)
def test_external_data_inside_a_node_counts_as_a_source(project, place):
    net = model(f"(float[2] x) => (float[2] y) {{ {INNER_WEIGHTS[place]} }}")
    for each in (each for node in net.graph.node for each in node.attribute):
        for tensor in (each.t, *each.g.initializer):
            if tensor.float_data:  # ONNX moves only raw data to an external file.
                tensor.raw_data = np.float32(tensor.float_data).tobytes()
                del tensor.float_data[:]
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(net, "net.onnx", save_as_external_data=True, **options)
    recipe = project.recipe(model={"onnx": "net.onnx"})
    for weight in ([1, 2], [3, 4]):
        np.float32(weight).tofile("weights.bin")
        project.run("export", recipe)
        exported = Session(files.load(project.folder / "build/net.onnx"))
        assert exported({"x": np.zeros(2, np.float32)})["y"].tolist() == weight
    assert read_outline(project.folder / "net.onnx").external_files == ("weights.bin",)


def test_an_empty_tensor_may_have_an_empty_external_file(tmp_path):
    text = "(float[2] x) => (float[2] y) { y = Concat<axis = 0>(x, nothing) }"
    options = {"location": "weights.bin", "size_threshold": 0}
    net = model(text, nothing=normal(0))
    onnx.save(net, tmp_path / "in.onnx", save_as_external_data=True, **options)
    assert files.load(tmp_path / "in.onnx").nodes[0].inputs[1].values.size == 0


@pytest.mark.parametrize("kind", ["FLOAT", "FLOAT16", "BFLOAT16", "INT4", "BOOL", "STRING"])
def test_external_weights_of_each_type_read_the_same_in_onnx(tmp_path, kind):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    numbers = np.random.default_rng(0).integers(0, 7, (33, 35))
    values = (numbers.astype(str) if kind == "STRING" else numbers).astype(dtype).T
    weight, output = gs.Constant("w", values), gs.Variable("y", dtype)
    graph = gs.Graph([gs.Node("Identity", "", {}, [weight], [output])], [], [output], opset=21)
    files.save_with_external_data(graph, path := tmp_path / "out.onnx")
    by_onnx = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    for found in (by_onnx, files.load(path).nodes[0].inputs[0].values):
        assert (found.dtype, found.tolist()) == (dtype, values.tolist())


@pytest.mark.parametrize("length", [2, 64 * 4, 64 * 64 * 4 - 4])
def test_refuses_an_external_weight_that_is_shorter_than_its_shape(tmp_path, length):
    onnx.save(dense(64), path := tmp_path / "in.onnx", save_as_external_data=True)
    net = onnx.load(path, load_external_data=False)
    for entry in net.graph.initializer[0].external_data:
        entry.value = str(length) if entry.key == "length" else entry.value
    path.write_bytes(net.SerializeToString())
    with pytest.raises(RecipeError, match="not a usable ONNX file"):
        files.load(path)
