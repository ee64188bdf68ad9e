"""An edit is never missed, a current build is never called stale, and no stale file stays."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from support import graphs
from trtbuild import api
from trtbuild.cache.store import Cache
from trtbuild.pipeline.artifacts import stored
from trtbuild.pipeline.exporting import revisions
from trtbuild.records import Record
from trtbuild.records.hub import HubCommit

CLASSIFIER = "(float[1, 3, 8, 8] image) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool(image) }"
COUNTER = """(float[n] x) => (float[frames] y) {
    whole = Ceil(x)
    sum = ReduceSum<keepdims = 0>(whole)
    total = Cast<to = 7>(sum)
    steps = Range(zero, total, one)
    times = Cast<to = 1>(steps)
    y = Sin(times)
}"""


def names_in(folder):
    return {each.name for each in Path(folder).iterdir()}


def is_current(recipe="net.yaml", out="build"):
    with api.started(recipe) as pipeline:
        return stored._current(pipeline, Path(out)) is not None


def is_stale(project):
    return json.loads(project.run("inspect", "build/net.plan", "--json").stdout)["stale"]


def image(path, value=0):
    Path(path).parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(value).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize("folder", ["../cache/models", "../cache/entries/mine", "site-packages"])
def test_a_model_counts_wherever_it_lies(project, folder):
    Path(folder).mkdir(parents=True)
    project.recipe(model={"onnx": f"{folder}/m.onnx"}, profiles={"batch": 2})
    hashes = set()
    for seed in (1, 2):
        onnx.save(graphs.dense(seed=seed), f"{folder}/m.onnx")
        assert not is_current()
        hashes.add(project.result("export", "net.yaml")["files"]["onnx"]["sha256"])
        assert is_current()
    assert len(hashes) == 2


def test_only_samples_count_in_a_folder_of_samples(project):
    image("a.png")
    project.onnx_recipe(graphs.model(CLASSIFIER), data={"images": "."})
    project.run("build", "net.yaml", "--junit", "checks.xml")
    project.write(".DS_Store", "")
    with Path("net.yaml").open("a") as recipe:
        recipe.write("# a comment\n")
    assert is_current()
    assert is_stale(project) is False
    image("a.png", 1)
    assert (is_current(), is_stale(project)) == (False, True)
    image("a.png")
    assert is_current()
    image("night/b.png")
    assert (is_current(), is_stale(project)) == (False, True)
    assert project.result("export", "net.yaml")["samples"][0]["suffixes"] == {".png": 2}


def test_a_checkout_that_moves_away_from_its_samples(project):
    np.save("samples.npy", graphs.normal(2, 32))
    project.onnx_recipe(data=str(project.folder / "samples.npy"))
    Path("first").mkdir()
    for name in ("net.yaml", "net.onnx"):
        shutil.move(name, "first")
    project.run("export", "first/net.yaml", "--out", "first/build")
    shutil.copytree("first", "deeper/second")
    assert is_current("deeper/second/net.yaml", "deeper/second/build")
    np.save("samples.npy", graphs.normal(2, 32, seed=1))
    assert not is_current("deeper/second/net.yaml", "deeper/second/build")


def test_the_keys_that_change_the_graph(project):
    project.run("export", project.onnx_recipe())
    project.onnx_recipe(builder={"workspace": "1GiB"}, verify={"tolerance": 0.1})
    assert is_current()
    project.onnx_recipe(builder={"tf32": not api.load_recipe("net.yaml").builder.tf32})
    assert not is_current()


def test_a_build_removes_what_only_its_predecessor_published(project):
    np.save("samples.npy", graphs.normal(8, 32))
    project.run("build", project.onnx_recipe(data="samples.npy"))
    project.write("build/net.notes", "the user's")
    project.run("export", "net.yaml")
    assert Path("build/net.plan").exists()
    said = project.run("export", project.onnx_recipe(precision="fp16")).stdout
    assert "net.plan is left from another build" in said
    assert f"removed    {Path('build/net.npz')}" in said
    assert names_in("build") == {"net.json", "net.onnx", "net.plan", "net.notes"}


def test_a_plan_that_an_export_left_goes_with_the_next_build(project):
    project.run("build", project.onnx_recipe())
    keys = {"split": ["total"], "profiles": [{"n": [1, 2, 4], "length": [1, 8, 16]}]}
    model = graphs.model(COUNTER, zero=np.int64(0), one=np.int64(1))
    project.run("export", project.onnx_recipe(model, inputs={"x": {"range": [1, 4]}}, **keys))
    assert "net.plan" in names_in("build")
    project.run("build", "net.yaml")
    assert not names_in("build") & {"net.plan", "net.onnx"}


def test_it_removes_no_file_that_was_replaced_is_read_or_lies_elsewhere(project):
    project.run(
        "build", project.onnx_recipe(precision="int8", data="random", verify={"tolerance": 1})
    )
    project.write("build/net.plan", "built by hand")
    manifest = json.loads(Path("build/net.json").read_bytes())
    shutil.copy("build/net.onnx", "net.copy")
    manifest["files"]["weights"] = manifest["files"]["onnx"] | {"name": "../net.copy"}
    Path("build/net.json").write_text(json.dumps(manifest))
    result = project.result(
        "export", project.onnx_recipe(calibration={"cache": "build/net.ranges"})
    )
    assert all(Path(name).exists() for name in ("build/net.plan", "build/net.ranges", "net.copy"))
    assert any("net.plan" in warning for warning in result["warnings"])


def test_nested_stages_never_share_a_lock(project):
    def outer(_):
        return cache.stage("plan", "one key", Record, lambda _: Record()).record

    with Cache() as cache:
        assert cache.stage("buckets", "one key", Record, outer).record == Record()


def test_bench_refuses_a_plan_of_an_earlier_recipe(project):
    project.run("build", project.onnx_recipe())
    project.onnx_recipe(builder={"workspace": "1GiB"})
    assert "built before" in project.error("bench", "net.yaml", exits=2)
    project.run("export", "net.yaml")
    assert "built before" in project.error("bench", "net.yaml", exits=2)


def test_a_tuned_build_is_its_recipes(project):
    project.run("export", project.onnx_recipe(precision="fp16", passes={"skip": ["cleanup"]}))
    manifest = json.loads(Path("build/net.json").read_bytes())
    chosen = {"precision": "fp16", "passes.skip": ["cleanup"]}
    manifest["tuning"] = [{"settings": chosen, "chosen": True}]
    Path("build/net.json").write_text(json.dumps(manifest))
    project.onnx_recipe(precision="bf16")
    assert is_current()
    project.onnx_recipe(precision="fp32")
    assert not is_current()


def test_a_build_follows_the_commit_of_its_hub_model(project, monkeypatch):
    def move_to(commit):
        found = HubCommit(repository="owner/model", commit=commit)
        monkeypatch.setattr(revisions, "commit_of", lambda cache, model: found)

    monkeypatch.setattr(revisions, "pinned", lambda cache, recipe: recipe)
    move_to("first")
    project.run("export", project.onnx_recipe())
    assert is_current()
    move_to("second")
    assert not is_current()


@pytest.mark.parametrize("key", ["model", "data"])
def test_a_file_whose_folder_the_manifest_omits_is_asked_for(project, key):
    project.run("export", project.onnx_recipe())
    path = project.folder / "build" / "net.json"
    manifest, hidden = json.loads(path.read_text()), "elsewhere-0123456789ab/net.onnx"
    manifest["recipe"][key] = {"onnx": hidden} if key == "model" else hidden
    if key == "data":
        manifest["recipe"]["model"]["onnx"] = "../net.onnx"
        manifest["recipe_paths"].append(["data"])
    path.write_text(json.dumps(manifest))
    assert "--set KEY=PATH" in project.error("export", path, exits=2)
