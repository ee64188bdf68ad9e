"""What the releases promised: the names that their user docs show, and a plain int8 build.

`surface.txt` comes from release c915b55. A line leaves it only with an upgrade step in the
changelog. `stored/` comes from release 720f477, and is never written again.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbuild
from support import graphs
from support.project import statuses
from support.releases import is_within, read
from trtbuild.recipe.schema.accuracy import Criteria

HERE = Path(__file__).parent


@pytest.fixture
def stored(project):
    shutil.copytree(HERE / "stored", project.folder, dirs_exist_ok=True)
    return project


def test_every_released_name_flag_and_field_is_still_there(stored):
    released = set((HERE / "surface.txt").read_text(encoding="utf-8").splitlines())
    assert len(released) > 500
    assert sorted(released - runpy.run_path(str(HERE / "surface.py"))["surface"]()) == []


def test_the_recipe_means_what_it_did(stored):
    # Paths were absolute then, and now start from the manifest's folder.
    old = Path("build/net.json").read_text().replace("/srv/project", "..")
    old, new = json.loads(old), stored.result("export", "net.yaml", "--out", "again")
    for field in ("format", "name", "recipe", "bindings", "profiles", "arithmetic"):
        assert is_within(old[field], new[field]), field
    assert statuses(new) == statuses(old)
    assert new["precision"]["compute_share"] == pytest.approx(old["precision"]["compute_share"])


def test_the_manifest_opens_whole(stored):
    from trtbuild.records.manifest import Manifest

    opened = Manifest.read(Path("build/net.json")).model_dump(mode="json")
    assert is_within(read("build/net.json"), opened)


def test_the_manifest_stands_for_its_recipe(stored):
    moved = ["--set", "model.onnx=source.onnx", "--set", "data=samples.npz"]
    result = stored.result("build", "build/net.json", *moved)
    assert statuses(result)["precision"] == "passed"
    assert is_within(read(HERE / "stored/build/net.json")["bindings"], result["bindings"])


def test_the_samples_beside_the_manifest_still_give_the_cases_of_verify(stored):
    from trtbuild.pipeline.checks.plan_check import cases_by_onnxruntime
    from trtbuild.records.manifest import Manifest

    manifest = Manifest.read(Path("build/net.json"))
    cases = cases_by_onnxruntime(
        manifest, Path("build/net.onnx"), Path("build/net.npz"), Criteria()
    )
    assert [case.point.sizes for case in cases] == [c.sizes for c in manifest.accuracy[0].cases]
    samples = np.load("samples.npz")["x"]
    for case in cases:
        assert all((row == samples).all((1, 2, 3)).any() for row in case.inputs["x"])
        assert case.expected["y"].shape == (case.point.sizes["batch"], 4)


@pytest.mark.parametrize(
    ("recipe", "ranges"), [("net", "build/net.ranges"), ("example", "example.ranges")]
)
def test_every_stored_range_is_used(stored, recipe, ranges):
    arguments = [f"{recipe}.yaml", "--out", "again", "--set", f"calibration.cache={ranges}"]
    calibration = stored.result("export", *arguments)["precision"]["calibration"]
    assert calibration["imported"] == calibration["tensors"] > 0
    assert read(f"again/{recipe}.ranges")["clip"] == read(ranges)["clip"]


def test_its_cache_entries_do_no_harm(stored):
    model = onnx.load("source.onnx")
    model.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(graphs.normal(16, 4), "h"))
    onnx.save(model, "source.onnx")
    used = stored.result("export", "net.yaml", "--out", "used", "--cache-dir", "cache")
    assert used["files"] == stored.result("export", "net.yaml", "--out", "fresh")["files"]


def test_the_example_is_the_same_model():
    import torch

    from trtbuild.example import untrained

    logits = untrained(classes=10)(torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32))
    assert np.allclose(logits.detach(), np.load(HERE / "stored/example-logits.npy"), atol=1e-5)


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        (1, "export net.yaml --set verify={tolerance:0,max_trials:0}"),
        (2, "export missing.yaml"),
        (3, "build unknown.onnx"),
        (4, "build net.yaml --set target=tensorrt-8.6"),
    ],
)
def test_exit_codes(stored, code, arguments):
    text = "(float[5] x) => (float[5] y) { y = com.microsoft.NoSuchOp(x) }"
    onnx.save(graphs.model(text), "unknown.onnx")
    stored.run(*(each.replace(":", ": ") for each in arguments.split()), exits=code)


def test_an_error_carries_its_parts(stored):
    stored.write("typo.yaml", "model: {onnx: source.onnx}\nprecison: fp16\n")
    with pytest.raises(trtbuild.RecipeError) as caught:
        trtbuild.load_recipe("typo.yaml")
    error = caught.value
    assert "precison" in error.what and "typo.yaml:2" in error.where and "precision" in error.fix
