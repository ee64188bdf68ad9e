"""A model loads as its repository does: `root`, objects in `args`, holders and `prepare`."""

import copy
import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml

from trtbuild.cache.store import Cache
from trtbuild.errors import RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.loading.load import load_model
from trtbuild.pipeline.artifacts import locations, provenance
from trtbuild.recipe import load_recipe
from trtbuild.records.manifest import Manifest

ROW = {"x": {"shape": [1, 4]}}
NETS = """
    from __future__ import annotations
    import dataclasses, enum, torch
    from torch import nn
    class Kind(enum.Enum):
        WIDE = "wide"
    @dataclasses.dataclass
    class Stage:
        width: int
        kind: Kind = Kind.WIDE
    @dataclasses.dataclass
    class Settings:
        stages: list[Stage]
    class Keeps(nn.Module):
        def __init__(self, given, settings: Settings | None = None, later: Undefined = None):
            super().__init__()
            self.given, self.settings = given, settings
    class Reads(nn.Linear):
        def __init__(self, cfg, password=None):
            super().__init__(4, int(open(cfg).read()))
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.two = nn.Linear(4, 4), nn.Linear(4, 4)
        def fuse(self):
            fused = nn.Linear(4, 4)
            fused.weight.copy_(self.one.weight + self.two.weight)
            fused.bias.copy_(self.one.bias + self.two.bias)
            return fused
    class Stack(nn.Sequential):
        def __init__(self):
            super().__init__(Branches(), nn.Tanh(), Branches())
    class Predictor:
        def __init__(self):
            self.net, self.loss, self.gain = nn.Linear(4, 4), nn.L1Loss(), 1
        def read(self, path):
            self.gain = float(open(path).read())
        def infer(self, x):
            self.last = self.net(x)
            return self.last * self.gain
"""


@pytest.fixture(autouse=True)
def nets(project):
    project.write("repo/nets.py", NETS)


@contextmanager
def loaded(project, stem="net", **model):
    recipe = load_recipe(project.recipe(stem, model=model))
    with recipe.locating_errors(), load_model(SourceSettings.of(recipe)) as result:
        yield result


@pytest.mark.parametrize(
    ("file", "line", "others"),
    [
        ("a/m.py", "from .parts import K", ["a/parts.py"]),
        ("a/m.py", "from a.parts import K", ["a/parts.py"]),
        ("a/m.py", "from parts import K", ["a/parts.py"]),
        ("a/a.py", "from a.parts import K", ["a/parts.py"]),
        ("a/m.py", "from b.parts import K", ["b/parts.py"]),
        ("far.1/a/b/m.py", "from ..parts import K", ["far.1/a/parts.py", "far.1/a/b/__init__.py"]),
        ("a/m.py", "import sys; sys.path.append('c'); from parts import K", ["c/parts.py"]),
    ],
)
def test_a_file_is_imported_as_its_own_imports_need(project, file, line, others):
    for other in others:
        project.write(other, "K = 3")
    project.write(file, f"{line}\nimport torch\nnet = torch.nn.Linear(K, K)")
    path = list(sys.path)
    with loaded(project, "net", torch=f"{file}:net") as result:
        assert result.module.in_features == 3
    assert sys.path == path
    assert not {"a", "b", "parts"} & sys.modules.keys()


def test_objects_and_dataclasses_are_built_from_args(project):
    given = [
        {"_target_": "torch.nn.Linear", "_args_": [2], "out_features": 3},
        {"_target_": "nets.Stage", "_partial_": True, "width": 5},
        {"_target_": "builtins.dict", "_recursive_": False, "raw": {"_target_": "nowhere.Class"}},
    ]
    args = {"given": given, "settings": {"stages": [{"width": 7, "kind": "wide"}]}}
    with loaded(project, torch="nets:Keeps", root="repo", args=args) as result:
        layer, partial, raw = result.module.given
        (stage,) = result.module.settings.stages
        assert (layer.out_features, partial().width) == (3, 5)
        assert raw == {"raw": {"_target_": "nowhere.Class"}}
        assert (stage.width, stage.kind.name) == (7, "WIDE")
        assert Path.cwd() == project.folder


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"torch": "nets:Stack", "root": None}, "`root: repo`"),
        ({"torch": "nets:Stack", "root": "nowhere"}, "not a folder"),
        ({"torch": "repo/net.py:Stack"}, "did you mean `nets.py`"),
        ({"torch": "nets:Keeps"}, r"`args: \{given: VALUE\}`"),
        ({"torch": "nets:Keeps", "args": {"givn": 1}}, "did you mean `given`"),
        ({"torch": "nets:Keeps", "args": {"given": 1, "settings": {}}}, r"settings: \{stages: "),
        ({"torch": "nets:Keeps", "args": {"given": {"_target_": "nets.Stge"}}}, "`Stage`"),
        ({"torch": "nets:Keeps", "args": {"given": {"_target_": 3}}}, "package.module.Class"),
        ({"torch": "repo/nets.py:Reads", "root": None, "args": {"cfg": "nets.py"}}, "`root: repo`"),
        ({"torch": "nets:Predictor"}, "`method: infer`"),
        ({"torch": "nets:Predictor", "method": "infr"}, "did you mean `infer`"),
        ({"torch": "nets:Stack", "prepare": "fuse"}, r'"\*\.fuse"'),
        ({"torch": "nets:Branches", "prepare": "fuze"}, "did you mean `fuse`"),
        ({"torch": "nets:Branches", "weights": "inner.pth"}, "into: one"),
        ({"torch": "nets:Branches", "weights": {"file": "inner.pth", "into": "on"}}, "`one`"),
    ],
)
def test_a_failure_to_load_gives_the_line_that_works(project, model, words):
    torch.save(torch.nn.Linear(4, 4).state_dict(), "inner.pth")
    with pytest.raises(RecipeError, match=words), loaded(project, **{"root": "repo"} | model):
        pass
    assert Path.cwd() == project.folder


def test_the_ignore_line_of_an_error_works(project):
    state = torch.nn.Linear(4, 4).state_dict() | {"aux.0.weight": torch.ones(1)}
    torch.save(state, "repo/best.pth")
    model = {"torch": "torch.nn:Linear", "args": {"_args_": [4, 4]}, "weights": "repo/best.pth"}
    with pytest.raises(RecipeError) as caught, loaded(project, **model):
        pass
    with loaded(project, **model | yaml.safe_load(caught.value.fix.split("`")[-2])) as result:
        assert result.module.weight.equal(state["weight"])


def test_prepare_swaps_in_returned_modules_and_keeps_track_of_missing_weights(project):
    model = {"torch": "repo/nets.py:Stack"}
    with loaded(project, **model) as result:
        torch.save(state := result.module.state_dict(), "all.pth")
    model |= {"prepare": ["*.fuse"], "weights": "all.pth"}
    with loaded(project, **model) as result:
        assert result.module[2].bias.equal(state["2.one.bias"] + state["2.two.bias"])
    model["weights"] = {"file": "all.pth", "ignore": "2.two"}
    assert "no weights for 2," in project.error(
        "export", project.recipe(model=model, inputs={"input": ROW["x"]}), exits=2
    )


def test_a_holder_builds_from_another_folder_and_leaks_nothing(project):
    torch.save({f"module.{n}": t for n, t in torch.nn.Linear(4, 4).state_dict().items()}, "w.pth")
    project.write("repo/gain.txt", "3")
    prepare = [{"method": "read", "args": {"path": "gain.txt"}}]
    model = {"torch": "nets:Predictor", "root": "../repo", "method": "infer", "prepare": prepare}
    recipe = project.recipe("recipes/net", model=model | {"weights": "../w.pth"}, inputs=ROW)
    first = project.result("export", recipe)["files"]["onnx"]["sha256"]
    text = Path("build/net.json").read_text()
    assert str(project.folder) not in text
    assert {"../repo/gain.txt", "../repo/nets.py"} <= json.loads(text)["sources"].keys()
    project.write("repo/gain.txt", "4")
    assert project.result("export", recipe)["files"]["onnx"]["sha256"] != first


def test_a_copy_of_a_holder_uses_its_own_weights(project):
    """The reference runs on such a copy when there is a GPU."""
    with loaded(project, torch="repo/nets.py:Predictor", method="infer") as result:
        copied = copy.deepcopy(result.module).double()
        assert copied.infer(torch.ones(4).double()).allclose(result.module(torch.ones(4)).double())


def test_a_manifest_rebuilds_in_the_folder_of_its_recipe(project):
    project.write("repo/width.txt", "2")
    model = {"torch": "nets:Reads", "args": {"cfg": "width.txt"}}
    project.run("export", project.recipe("repo/net", model=model, inputs={"input": ROW["x"]}))
    project.run("export", "build/net.json")


def test_init_takes_arguments(project):
    project.write("repo/width.txt", "2")
    assert "--set model.args.cfg=" in project.run("init", "repo/nets.py:Reads", exits=2).stderr
    options = ["--set", "model.args.cfg=repo/width.txt", "-o", "recipes/net.yaml"]
    project.run("init", "repo/nets.py:Reads", *options)
    model = yaml.safe_load(Path("recipes/net.yaml").read_text())["model"]
    assert model == {
        "torch": "../repo/nets.py:Reads",
        "root": "..",
        "args": {"cfg": "repo/width.txt"},
    }
    with loaded(project, "recipes/again", **model) as result:
        assert result.module.out_features == 2


def test_the_keys_count_in_staleness_and_their_secrets_are_hidden(project):
    project.write("repo/width.txt", "2")
    args = {"_args_": [{"_target_": "nets.Reads", "cfg": "width.txt", "password": "opensesame"}]}
    model = {"torch": "torch.nn:Sequential", "root": "repo", "args": args}
    project.run("export", project.recipe(model=model, inputs={"input": ROW["x"]}))
    assert "opensesame" not in Path("build/net.json").read_text()
    with Cache() as cache:
        built = locations.located(
            Manifest.read(Path("build/net.json")), Path("build"), cache.places
        )
    assert provenance.has_the_graph_of(built, load_recipe("net.yaml"))
    for key, value in {"root": None, "prepare": "eval", "replace": {"a.b": "c.py:d"}}.items():
        assert not provenance.has_the_graph_of(
            built, load_recipe("net.yaml", {f"model.{key}": value})
        )
