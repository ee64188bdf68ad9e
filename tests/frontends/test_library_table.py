"""The table of source libraries agrees with the schema, the loaders and the extras."""

import re
from importlib.util import find_spec

import pytest
from pydantic import ValidationError

from support.project import REPOSITORY
from trtbuild.commands import starters
from trtbuild.recipe.schema.libraries import LIBRARIES
from trtbuild.recipe.schema.model import Model

MODEL_KEYS = {field.alias or name for name, field in Model.model_fields.items()}


def test_every_key_of_model_is_a_library_or_is_allowed_by_one():
    assert {key for each in LIBRARIES for key in (each.key, *each.allowed_keys)} == MODEL_KEYS


@pytest.mark.parametrize("library", [each for each in LIBRARIES if each.key != "onnx"])
def test_a_library_has_a_loader_and_an_extra(library):
    assert find_spec(f"trtbuild.frontends.torch.libraries.{library.key}")
    project = (REPOSITORY / "pyproject.toml").read_text(encoding="utf-8")
    assert re.search(rf"^{library.extra} = \[", project, re.MULTILINE)


def test_a_key_that_the_library_does_not_allow_is_refused():
    with pytest.raises(ValidationError, match="`class` has no meaning beside `timm`"):
        Model.model_validate({"timm": "resnet18", "class": "ResNet"})


@pytest.mark.parametrize(
    ("files", "key", "args"),
    [
        (["config.json"], "huggingface", None),
        (["config.json", "modules.json"], "sentence_transformers", None),
        (["config.json", "diffusion_pytorch_model.safetensors"], "diffusers", None),
        (["model_index.json", "unet"], "diffusers", {"subfolder": "unet"}),
        (["model_index.json", "transformer"], "diffusers", {"subfolder": "transformer"}),
    ],
)
def test_init_recognizes_a_checkpoint_by_its_files(tmp_path, files, key, args):
    for name in files:
        (tmp_path / name).touch()
    section = starters._source(str(tmp_path))
    assert section.pop("args", None) == args
    assert section == {key: str(tmp_path)}


def test_init_recognizes_a_library_by_its_hub_owner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert starters._source("timm/resnet18.a1_in1k") == {"timm": "resnet18.a1_in1k"}
