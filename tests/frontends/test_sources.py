"""Where a model and its weights come from."""

import argparse
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import yaml

from support import graphs, modules
from support.project import statuses
from trtbuild import load_recipe
from trtbuild.errors import MachineError, RecipeError
from trtbuild.frontends import open_source
from trtbuild.frontends.settings import SourceSettings
from trtbuild.tracking import file_reads

SOURCE = """
    class Net(nn.Module):
        def __init__(self, width=3):
            super().__init__()
            self.head = nn.Linear(4, width)

        def forward(self, x):
            return self.head(x)

    def make(width):
        return nn.DataParallel(Net(width))

    instance = Net(5).eval()
    number = 7
"""
STATE = {"head.weight": torch.full((3, 4), 2.0), "head.bias": torch.arange(3.0)}
OTHER = {name: value + 1 for name, value in STATE.items()}


def answer(project, code=SOURCE, **model):
    with open_source(
        SourceSettings.of(load_recipe(modules.recipe(project, code, model=model)))
    ) as source:
        return source.run({"x": np.ones((1, 4), np.float32)})["output"][0].tolist()


def prefixed(prefix, state=STATE):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    ("model", "width"),
    [
        ({"args": {"width": 2}}, 2),
        ({"torch": "net.py:make", "args": {"width": 6}}, 6),
        ({"torch": "net.py:instance"}, 5),
        ({"torch": "net:Net"}, 3),
    ],
)
def test_a_class_factory_or_instance(project, model, width):
    assert len(answer(project, **model)) == width
    assert "net" not in sys.modules


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"torch": "net.py:net"}, "did you mean `Net`"),
        ({"torch": "net.py:number"}, "not a torch.nn.Module"),
        ({"torch": "net.py"}, "write `file.py:name`"),
        ({"torch": "absent.py:Net"}, "there is no file"),
        ({"torch": "net.py:instance", "args": {"width": 1}}, "takes no `args`"),
        ({"args": {"depth": 1}}, "has no argument `depth`"),
    ],
)
def test_a_wrong_source(project, model, words):
    with pytest.raises(RecipeError, match=words):
        answer(project, **model)


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        {"model": STATE, "epoch": 3, "loss": torch.tensor(0.1)},
        {"state_dict": prefixed("module.")},
        {"state_dict": prefixed("model."), "pytorch-lightning_version": "2.5"},
        {"model": {"state_dict": prefixed("_orig_mod.module.")}},
        {"model": STATE, "best": dict(STATE), "ema": None},
        {"model": STATE, "teacher": {name: each[:2] for name, each in OTHER.items()}},
        prefixed("network."),
        {"generator": STATE, "optimizer": {"state": {}}},
        {"model": STATE, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9)},
        {name: value.half() for name, value in STATE.items()},
    ],
)
def test_checkpoints_as_people_save_them(project, content):
    torch.save(content, "best.pt")
    assert answer(project, weights="best.pt") == [8, 9, 10]


@pytest.mark.parametrize(
    ("layer", "extra"),
    [("nn.LazyLinear(3)", {}), ("Versioned(4, 3)", {"head._extra_state": {"version": 2}})],
)
def test_a_checkpoint_fills_a_lazy_layer_and_extra_state(project, layer, extra):
    versioned = """
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return {"version": 1}

        def set_extra_state(self, state):
            assert state == {"version": 2}
    """
    source = SOURCE.replace("nn.Linear(4, width)", layer)
    torch.save(STATE | extra, "best.pt")
    assert answer(project, versioned + source, weights="best.pt") == [8, 9, 10]
    torch.save({"head.weight": STATE["head.weight"]}, "best.pt")
    with pytest.raises(RecipeError, match=r"missing: head\.bias"):
        answer(project, versioned + source, weights="best.pt")


def test_safetensors(project):
    safetensors.torch.save_file(prefixed("module."), "best.safetensors")
    with file_reads.recording() as seen:
        assert answer(project, weights="best.safetensors") == [8, 9, 10]
    assert str(project.folder / "best.safetensors") in seen


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"head.weight": STATE["head.weight"]}, "missing: head.bias"),
        (STATE | {"tail.bias": torch.ones(1)}, "unexpected: tail.bias"),
        (STATE | {"head.bias": torch.ones(9)}, r"head.bias is \[9\], not \[3\]"),
        ({"epoch": 3}, "holds no weights"),
        ({"generator": STATE, "average": OTHER}, "generator, average"),
        ({"model": STATE, "ema": {"module": OTHER, "updates": 9}}, r"model, ema\.module"),
        (
            {"state_dict": STATE, "state_dict_ema": prefixed("module.", OTHER)},
            "key: state_dict_ema",
        ),
        (STATE | prefixed("ema.", OTHER), "its top level, ema"),
        (prefixed("student.") | prefixed("teacher.", OTHER), "student, teacher"),
        (prefixed("net.") | {"loss.weight": torch.ones(3)}, "only the part.*under `net`"),
    ],
)
def test_a_checkpoint_loads_strictly(project, content, words):
    torch.save(content, "best.pt")
    with pytest.raises(RecipeError, match=words):
        answer(project, weights="best.pt")


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ({"model": OTHER, "ema": {"module": STATE}}, {"key": "ema.module"}),
        ({"model": OTHER, "ema": {"module": STATE}}, {"key": "ema"}),
        ({"model": STATE, "model_ema": OTHER}, {"key": "model"}),
        ({"state": prefixed("model.", OTHER) | prefixed("ema.module.")}, {"key": "state.ema"}),
        ([OTHER, STATE], {"key": 1}),
        (STATE | prefixed("ema.", OTHER), {"ignore": "ema"}),
        ({"model": prefixed("module.", STATE | prefixed("aux."))}, {"ignore": ["aux.*"]}),
    ],
)
def test_the_recipe_picks_the_weights(project, content, keys):
    torch.save(content, "best.pt")
    assert answer(project, weights={"file": "best.pt"} | keys) == [8, 9, 10]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"key": "modle"}, "did you mean `model`"),
        ({"ignore": "head.bias"}, "no weights for head, so output would be random"),
        ({"kye": "model"}, "did you mean `key`"),
    ],
)
def test_a_wrong_pick(project, keys, words):
    torch.save({"model": STATE}, "best.pt")
    with pytest.raises(RecipeError, match=words):
        answer(project, weights={"file": "best.pt"} | keys)


def test_a_plain_path_is_stored_as_one(project):
    recipe = load_recipe(modules.recipe(project, SOURCE, model={"weights": "best.pt"}))
    assert recipe.as_json()["model"]["weights"] == str(project.folder / "best.pt")


def test_arguments_and_constants_are_plain_values(project):
    text = "{act: relu, names: {0: cat, '1': dog}, stages: [[wide, 2]], rate: 1e-3, none: null}"
    path = project.write(
        "net.yaml",
        f"model: {{torch: 'net.py:Net', args: {text}}}\ninputs: {{x: {{value: {text}}}}}",
    )
    recipe = load_recipe(path)
    expected = {"act": "relu", "names": {0: "cat", "1": "dog"}, "stages": [["wide", 2]]}
    expected |= {"rate": 0.001, "none": None}
    for found in (recipe.model.args, recipe.inputs["x"].value):
        assert yaml.safe_load(yaml.safe_dump(found)) == expected  # it dumps no subclass of str


def test_a_recipe_is_read_without_libyaml(project, monkeypatch):
    monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    assert load_recipe(modules.recipe(project, SOURCE)).name == "net"


@pytest.mark.parametrize("version", ["2.5.0a0+872d972e41.nv24.08", "2.10.0a0", "1.13.1"])
def test_an_old_torch_is_refused(project, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(MachineError, match=r"(?s)torch 2\.11 or newer.*another machine"):
        answer(project)


def test_a_pre_release_of_torch_counts(project, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0a0+nv26.02")
    assert len(answer(project)) == 3


@pytest.mark.parametrize("name", ["best.pt", "best.safetensors"])
@pytest.mark.parametrize("text", ["", "version https://git-lfs.github.com/spec/v1"])
def test_a_file_that_is_no_checkpoint(project, name, text):
    project.write(name, text)
    with pytest.raises(RecipeError, match="is not a checkpoint"):
        answer(project, weights=name)


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_nothing_is_unpickled_unasked(project):
    torch.save({"model": STATE, "extra": LeavesAMark()}, "best.pt")
    with pytest.raises(RecipeError, match="unpickle: true"):
        answer(project, weights="best.pt")
    assert not Path("mark").exists()
    assert answer(project, weights="best.pt", unpickle=True) == [8, 9, 10]
    assert Path("mark").exists()


def test_nor_from_a_saved_program(project):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1, 4),)), "plain.pt2")
    torch.save(LeavesAMark(), "inputs.pt")
    with zipfile.ZipFile("plain.pt2") as plain, zipfile.ZipFile("net.pt2", "w") as changed:
        for name in plain.namelist():
            is_swapped = "sample_inputs" in name
            changed.writestr(
                name, Path("inputs.pt").read_bytes() if is_swapped else plain.read(name)
            )
    with pytest.raises(RecipeError, match="unpickle: true"):
        answer(project, torch="net.pt2")
    assert not Path("mark").exists()


def test_an_exception_shows_only_the_users_frames(project):
    recipe = modules.recipe(project, modules.forward("return F.layer_norm(x, (5,))"))
    error = project.error("export", recipe, exits=2)
    assert modules.place(project, "layer_norm") in error
    assert error.count(".py:") == 1


def test_a_wrapped_exception_shows_its_origin(project):
    body = "raise ImportError('could not import') from RuntimeError('no such operator')"
    error = project.error("export", modules.recipe(project, modules.forward(body)), exits=2)
    assert "caused by RuntimeError: no such operator" in error


def test_a_wrong_input_name(project):
    recipe = modules.recipe(
        project, modules.forward("return image", "image"), {"img": {"shape": [1]}}
    )
    assert "did you mean `image`" in project.error("export", recipe, exits=2)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_a_hugging_face_encoder_decoder_gives_its_encoder(project, transformers):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 20}
    transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).save_pretrained("t5")
    profiles = [{"batch": [1, 2, 3], "sequence": [1, 4, 9]}]
    manifest = project.result(
        "export", project.recipe(model={"huggingface": "t5"}, profiles=profiles)
    )
    assert modules.output_names(manifest) == ["last_hidden_state"]
    assert any("only the encoder" in warning for warning in manifest["warnings"])
    assert "../t5/model.safetensors" in manifest["sources"]
    misspelt = project.recipe(model={"huggingface": "t5", "class": "T5Encodermodel"})
    assert "`T5EncoderModel`" in project.error("export", misspelt, exits=2)


def test_a_timm_model_and_its_weights_file(project):
    timm = pytest.importorskip("timm")
    torch.save(timm.create_model("test_resnet").state_dict(), "timm.pth")
    safetensors.torch.save_file(torch.load("timm.pth"), "timm.safetensors")
    arguments = {"pretrained_cfg_overlay": {"file": "timm.safetensors"}}
    model = {"timm": "test_resnet", "args": arguments}
    manifest = project.result("build", project.recipe(model=model, profiles=[{"batch": [1, 2, 4]}]))
    assert statuses(manifest)["export"] == "passed"
    assert manifest["bindings"]["inputs"][0]["shape"] == ["batch", 3, 160, 160]
    assert "../timm.safetensors" in manifest["sources"]


def test_a_model_that_names_a_gpu_is_traced_on_the_cpu(project):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 4).cuda()
            def forward(self, x):
                return self.layer(x.to("cuda:0")) + torch.ones(4, device="cuda") + x.cuda()
    """
    assert statuses(project.result("export", modules.recipe(project, source)))["export"] == "passed"


def test_a_file_keeps_its_metadata(project):
    onnx.helper.set_model_props(proto := graphs.dense(), names := {"names": "{0: 'Bär'}"})
    recipe = project.onnx_recipe(proto, profiles=[{"batch": [1, 2, 4]}], precision="fp16")
    assert project.result("export", recipe)["metadata"] == names
    assert onnx.load(project.folder / "build/net.onnx").metadata_props == proto.metadata_props


def test_an_onnx_file_with_mixed_dtypes_is_blamed_itself(project):
    text = "(float16[8] x) => (float16[8] y) { y = Add(x, eps) }"
    recipe = project.onnx_recipe(graphs.model(text, eps=np.float32(1e-3)))
    error = project.error("export", recipe, exits=2)
    assert "net.onnx is not valid ONNX" in error
    assert "Add" in error


def test_the_reference_keeps_off_the_fast_path_of_a_stock_encoder(project):
    source = """
        def Net():
            return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    """
    padding = np.arange(3)[None] > 1
    inputs = {
        "src": {"shape": [1, 3, 4]},
        "src_key_padding_mask": {"shape": [1, 3], "dtype": "bool"},
    }
    with open_source(
        SourceSettings.of(load_recipe(modules.recipe(project, source, inputs, [])))
    ) as model:
        result = model.run({"src": graphs.normal(1, 3, 4), "src_key_padding_mask": padding})
    assert result["output"][padding].all()
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_gpu_tensor_that_is_made_on_import_or_cached_stays_on_the_cpu(project):
    source = """
        MEAN, GRIDS = torch.full((4,), 0.5).cuda(), {}

        class Net(nn.Module):
            def forward(self, x):
                if str(x.shape) not in GRIDS:
                    GRIDS[str(x.shape)] = torch.linspace(0, 1, 4, device="cuda").expand_as(x)
                return x - MEAN + GRIDS[str(x.shape)]
    """
    assert statuses(project.result("export", modules.recipe(project, source)))["export"] == "passed"
