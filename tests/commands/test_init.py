import json
import pickle
import zipfile
from pathlib import Path

import onnx
import pytest
import yaml
from jsonschema import validate

import trtbuild
from support import graphs, modules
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
        ([""], "give an ONNX file"),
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


def test_a_recurrent_state_shares_the_batch(project):
    text = "(float[?,?] input, float[2,?,8] state) => (float[?,?] y) { y = Abs(input) }"
    onnx.save(graphs.model(text), "vad.onnx")
    inputs = yaml.safe_load(project.run("init", "vad.onnx", "-o", "-").stdout)["inputs"]
    assert inputs == {
        "input": {"shape": ["batch", "sequence"]},
        "state": {"shape": [2, "batch", 8]},
    }


@pytest.mark.parametrize(
    ("layers", "shape", "profile"),
    [
        (
            "nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 3)",
            ["batch", 1, "height", "width"],
            {"height": 28, "width": 28},
        ),
        (
            "nn.Embedding(9, 4), nn.Linear(4, 2)",
            ["batch", "sequence"],
            {"sequence": [16, 128, 512]},
        ),
    ],
)
def test_a_torch_models_inputs_are_found_by_calling_it(project, layers, shape, profile):
    project.write("net.py", f"from torch import nn\nNet = lambda: nn.Sequential({layers})\n")
    project.run("init", "net.py:Net", "-o", "recipes/net.yaml")
    written = yaml.safe_load(Path("recipes/net.yaml").read_text(encoding="utf-8"))
    assert written["inputs"]["input"]["shape"] == shape
    assert written["profiles"] == [{"batch": [1, 4, 8]} | profile]
    project.run("export", "recipes/net.yaml")


def test_a_checkpoints_longest_input_is_found(project):
    import transformers

    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.BertConfig(max_position_embeddings=300, **sizes)
    transformers.BertModel(config).save_pretrained("tiny")
    written = yaml.safe_load(project.run("init", "tiny", "-o", "-").stdout)
    assert written["model"] == {"huggingface": "tiny"}
    assert written["profiles"][0]["sequence"] == [16, 128, 256]


def test_a_model_that_no_guess_fits_is_told_what_to_write(project):
    body = "return x1.permute(5, 4, 3, 2, 1, 0) + x2"
    project.write("net.py", modules.HEADER + modules.forward(body, "x1, x2"))
    error = project.run("init", "net.py:Net", exits=2).stderr
    assert "arguments: x1, x2" in error and "shape:" in error


def test_an_ultralytics_checkpoint_gets_a_recipe_and_is_not_unpickled(project):
    with zipfile.ZipFile("best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"cultralytics.nn.tasks\nPoseModel\n")
    assert "`unpickle: true`" in project.run("init", "best.pt").stderr
    recipe = trtbuild.load_recipe("best.yaml")
    assert (recipe.model.ultralytics.name, recipe.model.unpickle) == ("best.pt", False)
    assert recipe.postprocess.nms.format == "yolov8"


def ultralytics_checkpoint(task, **train_args):
    """Its pickle would also create the file `ran`, if anything loaded it."""
    model = f"cultralytics.nn.tasks\n{task}Model\n)R".encode()
    trap = b"cio\nopen\n(Vran\nVw\ntR"
    settings = pickle.dumps(train_args, protocol=0).removesuffix(b".")
    with zipfile.ZipFile("best.pt", "w") as archive:
        pickled = b"(Vmodel\n" + model + b"Vtrap\n" + trap + b"Vtrain_args\n" + settings + b"d."
        archive.writestr("best/data.pkl", pickled)


@pytest.mark.parametrize(
    ("task", "size", "expected"),
    [
        ("Detection", 320, {"letterbox": 320}),
        ("OBB", [512, 1024], {"letterbox": [512, 1024]}),
        ("Classification", 96, {"resize": 96, "crop": 96}),
        ("RTDETRDetection", 480, {"resize": [480, 480], "antialias": False}),
    ],
)
def test_an_ultralytics_recipe_has_the_checkpoints_own_settings(project, task, size, expected):
    ultralytics_checkpoint(task, imgsz=size, iou=0.6, max_det=40)
    written = yaml.safe_load(project.run("init", "best.pt", "-o", "-").stdout)
    sent = {"dtype": "uint8", "layout": "nhwc", "channel_order": "bgr"}
    assert written["preprocess"]["images"] == sent | expected
    nms = {"nms": {"format": "yolov8", "iou": 0.6, "limit": 40}}
    assert written.get("postprocess") == (nms if task == "Detection" else None)
    assert not Path("ran").exists()
