import numpy as np
import onnx
import pytest

from support.graphs import dense, model, normal
from trtbuild.accuracy.cpu.session import Session
from trtbuild.errors import RecipeError
from trtbuild.graph.io import files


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


def test_refuses_a_model_whose_weights_are_missing(tmp_path):
    onnx.save(dense(64), tmp_path / "in.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(RecipeError, match=r"weights\.bin"):
        files.load(tmp_path / "in.onnx")
