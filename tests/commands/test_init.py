import json
from pathlib import Path

import onnx
import pytest
import yaml
from jsonschema import validate

from support import graphs
from trtbuild import load_recipe

IMAGES = """(float[?,3,unk__1,?] image, float[?,words] "in:1") => (float[?,3,?,?] y, float[?,?] z) {
    y = Relu(image)
    z = Abs("in:1")
}"""


def test_a_starter_recipe_builds_at_once_and_points_to_its_schema(project):
    onnx.save(graphs.model(IMAGES), "my net.onnx")
    project.run("init", "my net.onnx", "-o", "recipes/first.yaml")
    text = Path("recipes/first.yaml").read_text(encoding="utf-8")
    schema = Path("recipes", text.splitlines()[0].partition("$schema=")[2])
    validate(yaml.safe_load(text), json.loads(schema.read_text(encoding="utf-8")))
    manifest = project.result("build", "recipes/first.yaml")
    shapes = [spec["shape"] for spec in manifest["bindings"]["inputs"]]
    assert shapes == [["batch", 3, "height", "width"], ["batch", "words"]]
    assert manifest["files"]["plan"]["name"] == "my_net.plan"


def test_nothing_is_overwritten_unasked(project):
    onnx.save(graphs.dense(), "net.onnx")
    mine, schema = project.write("net.yaml", "mine"), project.write("recipe.schema.json", "mine")
    assert "--force" in project.run("init", "net.onnx", exits=2).stderr
    assert (
        "model itself"
        in project.run("init", "net.onnx", "-o", "net.onnx", "--force", exits=2).stderr
    )
    assert mine.read_text() == "mine"
    project.run("init", "net.onnx", "--force")
    assert load_recipe(mine).model.onnx.name == "net.onnx"
    assert schema.read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_to_standard_output(project, encoding):
    line = "trtexec --onnx=net.onnx ^\r\n --noTF32"
    text = project.run("init", "--trtexec", "-", "-o", "-", stdin=line.encode(encoding)).stdout
    assert yaml.safe_load(text)["builder"] == {"tf32": False}
    assert list(project.folder.iterdir()) == []


def test_nothing_in_the_line_is_executed(project):
    project.run("init", "--trtexec", "touch a; trtexec --onnx=$(touch b).onnx > c", "-o", "-")
    assert list(project.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give an ONNX file"),
        (["absent.onnx"], "absent.onnx"),
        (["text.onnx"], "text.onnx"),
        (["--trtexec", "trtexec --fp16"], "--onnx: it is missing"),
        (["--trtexec", "trtexec --onnx=a --minShapes=x:8 --maxShapes=x:1"], "min <= opt <= max"),
        (["--trtexec", "trtexec --onnx=a --builderOptimizationLevel=9"], "optimization_level"),
        (["--trtexec", "trtexec --onnx=a", "--target", "cpu"], "not a target"),
    ],
)
def test_bad_input_writes_nothing(project, arguments, words):
    project.write("text.onnx", "this is no model")
    assert words in project.run("init", *arguments, exits=2).stderr
    assert [path.name for path in project.folder.iterdir()] == ["text.onnx"]
