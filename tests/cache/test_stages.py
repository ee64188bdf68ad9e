"""A stale hit is a wrong plan, so each thing that a stage depends on is changed here in turn."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import trtbuild
from support import graphs
from trtbuild.cache import digests
from trtbuild.cache.store import Cache
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.export import export_parts
from trtbuild.records import Record
from trtbuild.records.manifest import Gpu
from trtbuild.targets.target import Target

EVERYTHING = ["export", "graph", "plan"]


def pipeline_of(recipe, cache, **machine):
    context = BuildContext(recipe, cache)
    vars(context).update(machine)
    return Pipeline(context, export_parts(context).parts[0], recipe)


def test_each_part_of_the_recipe_redoes_only_what_depends_on_it(project, redone):
    project.onnx_recipe()
    assert redone() == EVERYTHING
    assert redone() == []
    assert redone("--set", "builder.workspace=1GiB") == ["plan"]
    assert redone("--set", "precision=fp16") == ["graph", "plan"]
    assert redone("--set", "passes.skip=[cleanup]") == ["graph"]  # which gives the same graph
    assert redone("--set", "profiles.0.batch=[1, 2, 8]") == EVERYTHING
    assert redone("--force") == EVERYTHING
    assert redone("--cache-dir", "other") == EVERYTHING


def test_the_model_file_counts_by_its_content(project, redone):
    project.onnx_recipe()
    redone()
    (project.folder / "net.onnx").touch()
    assert redone() == []
    onnx.save(graphs.dense(seed=5), "net.onnx")
    assert redone() == EVERYTHING


def test_a_file_that_changes_while_it_is_used(project):
    path = project.write("a.bin", "old")

    def make(folder):
        path.write_text(path.read_text() + " and new")
        return Record()

    with Cache() as cache:
        cache.stage("export", [], Record, make)
        assert cache.find("export", [], Record) is None


def test_the_sources_are_the_models_own_files(project):
    build = [sys.executable, "-m", "trtbuild", "export", project.onnx_recipe(), "--json"]
    (report,) = json.loads(subprocess.run(build, check=True, capture_output=True).stdout)
    assert list(report["result"]["sources"]) == ["../net.onnx"]


def test_external_data(project, redone):
    project.onnx_recipe()
    onnx.save(graphs.dense(64), "net.onnx", save_as_external_data=True, location="weights.bin")
    redone(command="export")
    (-np.fromfile("weights.bin", np.float32)).tofile("weights.bin")
    assert redone(command="export") == ["export", "graph"]


def test_a_link_that_moves_to_other_external_data(project, redone):
    for version, sign in (("v1", 1), ("v2", -1)):
        (project.folder / version).mkdir()
        onnx.save(graphs.dense(64), f"{version}/m.onnx", save_as_external_data=True, location="w")
        (sign * np.fromfile(f"{version}/w", np.float32)).tofile(f"{version}/w")
    project.recipe(model={"onnx": "latest/m.onnx"}, profiles={"batch": 2})
    for version in ("v1", "v2"):
        (project.folder / "latest").unlink(missing_ok=True)
        (project.folder / "latest").symlink_to(version)
        assert redone(command="export") == ["export", "graph"]


def test_force_redoes_each_stage_once_in_a_command(project):
    recipe = trtbuild.load_recipe(project.onnx_recipe())
    with Cache(force=True) as cache:
        first, second = (pipeline_of(recipe, cache).lowered.folder for _ in "12")
    with Cache(force=True) as cache:
        assert first == second != pipeline_of(recipe, cache).lowered.folder


def test_samples_that_change_or_appear(project, redone):
    (project.folder / "samples").mkdir()
    np.save("samples/a.npy", graphs.normal(2, 32))
    project.onnx_recipe(data="samples")
    redone(command="export")
    for name in ("a", "b"):
        np.save(f"samples/{name}.npy", graphs.normal(2, 32, seed=1))
        assert redone(command="export") == ["export", "graph"]


def test_a_sample_that_only_calibrates(project, redone):
    (project.folder / "samples").mkdir()
    for index in range(8):
        np.save(f"samples/{index}.npy", graphs.normal(2, 32, seed=index))
    project.onnx_recipe(data="samples", precision="fp16")
    redone(command="export")
    np.save("samples/5.npy", graphs.normal(2, 32, scale=1e5))
    assert "graph" in redone(command="export")


def test_a_users_pass_and_what_it_imports(project, redone):
    project.write("mine.py", "import wording\ndef note(graph): return wording.TEXT")
    project.write("wording.py", "TEXT = 'one'")
    project.onnx_recipe(passes={"extra": ["mine.py:note"]})
    redone(command="export")
    project.write("wording.py", "TEXT = 'two'")
    assert redone(command="export") == ["graph"]
    assert "two" in (project.folder / "build" / "net.json").read_text()


def test_model_code_its_imports_its_files_and_its_weights(project, redone):
    import safetensors.torch
    import torch

    def save_weights(value):
        safetensors.torch.save_file({"gain": torch.full([4], value)}, "weights.safetensors")

    model = """
        import pathlib, torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = torch.nn.Parameter(torch.ones(4))
                self.shift = float(pathlib.Path(__file__).with_name("shift.txt").read_text())
            def forward(self, x):
                from parts import activation
                return activation.apply(x * self.gain) + self.shift
        """
    project.write("model.py", model)
    project.write("parts/activation.py", "def apply(x): return x.relu()")
    project.write("shift.txt", "1")
    save_weights(2.0)
    source = {"torch": "model.py:Net", "weights": "weights.safetensors"}
    project.recipe(model=source, inputs={"x": {"shape": [2, 4]}})
    redone(command="export")
    assert redone(command="export") == []
    for change in (
        lambda: project.write("model.py", model.replace("+ self", "- self")),
        lambda: project.write("parts/activation.py", "def apply(x): return x.tanh()"),
        lambda: project.write("shift.txt", "2"),
        lambda: save_weights(3.0),
    ):
        before = (project.folder / "build" / "net.onnx").read_bytes()
        change()
        assert redone(command="export") == ["export", "graph"]
        assert (project.folder / "build" / "net.onnx").read_bytes() != before


def test_an_upgraded_package(project, redone, monkeypatch):
    project.onnx_recipe()
    redone(command="export")
    project.write("site/onnxruntime-99.0.dist-info/METADATA", "Name: onnxruntime\nVersion: 99.0")
    monkeypatch.setattr(sys, "path", [*sys.path, str(project.folder / "site")])
    monkeypatch.setattr(digests, "of_software", digests.of_software.__wrapped__)
    assert redone(command="export") == ["export", "graph"]


def test_the_tensorrt_release_and_the_gpu(project):
    recipe = trtbuild.load_recipe(project.onnx_recipe())

    def plan_folder(**machine):
        with Cache() as cache:
            return pipeline_of(recipe, cache, **machine).planned.folder

    gpus = [Gpu(name=name, compute_capability="8.9", memory=1 << 30, driver="") for name in "ab"]
    folders = [plan_folder(), plan_folder(target=Target("rtx", (9, 9)))]
    folders += [plan_folder(gpu=gpu) for gpu in (*gpus, gpus[0])]
    assert len(set(folders)) == 4


@pytest.mark.parametrize("damaged", ["model.plan", "index.json"])
def test_a_damaged_entry_is_made_again(project, redone, tmp_path, damaged):
    project.onnx_recipe()
    redone()
    (file,) = (tmp_path / "cache" / "entries").glob(f"plan-*/{damaged}")
    file.write_bytes(file.read_bytes()[:100])
    assert redone() == ["plan"]


def test_the_size_bound_evicts_but_does_not_break_a_build(project, redone, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTBUILD_CACHE_SIZE", "1 KB")
    project.onnx_recipe()
    assert redone() == redone() == EVERYTHING
    assert not any((tmp_path / "cache" / "entries").glob("*/*.plan"))


def test_concurrent_builds_do_each_stage_once(project, tmp_path):
    command = [sys.executable, "-m", "trtbuild", "build", project.onnx_recipe(), "-q"]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(subprocess.call, [command] * 3)) == [0] * 3
    stages = [entry.name.partition("-")[0] for entry in (tmp_path / "cache" / "entries").iterdir()]
    assert sorted(stage for stage in stages if stage in EVERYTHING) == EVERYTHING


@pytest.mark.parametrize("arguments", [["--help"], ["build", "net.yaml"]])
def test_an_unchanged_build_imports_nothing_heavy(project, arguments):
    project.onnx_recipe()
    command = [sys.executable, "-X", "importtime", "-m", "trtbuild", *arguments]
    log = [subprocess.run(command, check=True, capture_output=True, text=True) for _ in "12"][-1]
    imported = {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "tensorrt", "tensorrt_rtx", "onnx", "onnxruntime", "numpy"}
