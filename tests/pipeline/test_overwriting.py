"""No command writes over a file that it reads, however the two are spelt."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbuild
from support import graphs


@pytest.fixture
def refused(project, tmp_path):
    """Runs a command that must exit 2 with every file as it was, and returns what it says."""

    def snapshot():
        return {f: f.read_bytes() for f in project.folder.rglob("*") if f.is_file()}

    def run(*arguments, after_work=False):
        before = snapshot()
        said = project.run(*arguments, exits=2).stderr
        assert snapshot() == before
        assert after_work or not any((tmp_path / "cache").glob("entries/*"))
        assert "would overwrite" in said
        return said

    return run


@pytest.mark.parametrize("command", ["export", "build"])
@pytest.mark.parametrize("out", [".", "../project", "link"])
def test_the_source_model(project, refused, command, out):
    project.onnx_recipe(precision="fp16")
    Path("link").symlink_to(project.folder)
    said = refused(command, "net.yaml", "--out", out)
    assert "net.yaml:2" in said
    assert "`model.onnx`" in said


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_to_the_source_model(project, refused, link):
    project.onnx_recipe()
    Path("build").mkdir()
    link(Path("build/net.onnx"), project.folder / "net.onnx")
    refused("export", "net.yaml")


def test_through_the_python_api(project):
    with pytest.raises(trtbuild.RecipeError, match="would overwrite"):
        trtbuild.export(project.onnx_recipe(), ".")


@pytest.mark.parametrize("data", ["samples/other.npz", "samples"])
def test_samples(project, refused, data):
    Path("samples").mkdir()
    np.savez("samples/other.npz", x=graphs.normal(2, 32))
    project.onnx_recipe(name="other", data=data)
    assert "`data`" in refused("export", "net.yaml", "--out", "samples")


def test_ranges_that_are_reused(project, refused):
    project.write("build/net.ranges", "")
    project.onnx_recipe(precision="int8", data="random", calibration={"cache": "build/net.ranges"})
    assert "`calibration.cache`" in refused("export", "net.yaml")


def test_a_recipe_in_json_and_its_base(project, refused):
    project.onnx_recipe()
    project.write("other.json", json.dumps({"extends": "net.yaml"}))
    project.recipe("last", extends="other.json", name="other")
    for recipe in ("other.json", "last.yaml"):
        assert "a recipe" in refused("export", recipe, "--out", ".")


def test_external_data(project, refused):
    project.onnx_recipe(name="other")
    onnx.save(graphs.dense(64), "net.onnx", save_as_external_data=True, location="other.plan")
    assert "external data" in refused("build", "net.yaml", "--out", ".")


def test_the_source_of_another_recipe_in_the_command(project, refused):
    project.onnx_recipe(stem="a", name="b")
    project.onnx_recipe(stem="b")
    project.recipe("c", extends="b.yaml", data="missing.npz")
    said = refused("export", "a.yaml", "c.yaml", "--out", ".", after_work=True)
    assert "`model.onnx` of `c`" in said


def test_a_file_that_the_models_code_opens(project, refused):
    project.write("net.json", "2")
    model = """
        import pathlib, torch
        class Net(torch.nn.Module):
            gain = float(pathlib.Path("net.json").read_text())
            def forward(self, x): return x * self.gain
        """
    project.write("model.py", model)
    project.recipe(model={"torch": "model.py:Net"}, inputs={"x": {"shape": [1]}})
    refused("export", "net.yaml", "--out", ".", after_work=True)


def test_a_file_that_the_model_is_given(project, refused):
    project.write("net.json", "{}")
    project.write("model.py", "")
    project.recipe(model={"torch": "model.py:Net", "args": {"config": "net.json"}})
    assert "`model.args.config`" in refused("export", "net.yaml", "--out", ".")


@pytest.mark.parametrize("flag", ["--junit", "--markdown", "--report"])
@pytest.mark.parametrize("file", ["samples.npy", "mine.py", "build/net.npz", "recipe.txt"])
def test_a_report(project, refused, flag, file):
    for name in ("samples.npy", "mine.py", "build/net.npz"):
        project.write(name, "kept")
    recipe = project.onnx_recipe(name="net", data="samples.npy", passes={"extra": "mine.py:f"})
    recipe.rename("recipe.txt")
    refused("export", "recipe.txt", flag, file)


def test_a_timing_cache_that_is_something_else(project, refused):
    project.onnx_recipe(builder={"timing_cache": "net.onnx"})
    refused("build", "net.yaml")


def test_init(project, refused):
    project.onnx_recipe()
    Path("link.yaml").symlink_to("net.onnx")
    refused("init", "net.onnx", "-o", "link.yaml", "--force")


def test_a_manifest_as_the_recipe_is_rewritten(project):
    project.onnx_recipe()
    project.run("export", "net.yaml")
    project.run("build", "build/net.json")
    assert "plan" in json.loads(Path("build/net.json").read_bytes())["files"]


def test_a_file_of_an_outputs_name_that_is_not_written_is_no_obstacle(project):
    project.onnx_recipe(name="other", calibration={"cache": "other.ranges"})
    project.write("other.ranges", "kept")
    project.run("export", "net.yaml", "--out", ".")
    assert Path("other.ranges").read_text() == "kept"


def test_the_cache_sweeps_only_its_own_folders(project):
    project.onnx_recipe()
    kept = project.write("entries/diary/monday.txt", "kept")
    project.run("export", "net.yaml", "--cache-dir", ".")
    assert kept.exists()


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_report_over_a_file_that_only_a_failed_recipes_code_opened(project, refused, jobs):
    project.write("notes.txt", "kept")
    project.write("mine.py", "def f(graph): raise ValueError(open('notes.txt').read())")
    for stem in "ab":
        project.onnx_recipe(stem=stem, passes={"extra": "mine.py:f"})
    refused("export", "a.yaml", "b.yaml", "-j", jobs, "--junit", "notes.txt", after_work=True)


@pytest.mark.parametrize("file", ["net.npz", "net.second.npz"])
def test_a_report_over_a_file_of_a_part(project, refused, file):
    project.onnx_recipe(split=["total"])
    refused("export", "net.yaml", "--junit", f"build/{file}")


def test_two_reports_in_one_file(project, refused):
    refused("export", project.onnx_recipe(), "--junit", "a.txt", "--markdown", "./a.txt")


@pytest.mark.parametrize("file", ["names.txt", "models/net/config.pbtxt", "models/net/labels.txt"])
def test_a_report_of_package(project, refused, file):
    model = graphs.model("(float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }")
    project.write("names.txt", "cat\ndog\n")
    project.run("build", project.onnx_recipe(model))
    command = "package net.yaml --triton models --labels names.txt".split()
    project.run(*command)
    refused(*command, "--markdown", file, after_work=True)


def test_outputs_that_would_become_samples(project):
    Path("samples").mkdir()
    np.save("samples/a.npy", graphs.normal(2, 32))
    said = project.error("export", project.onnx_recipe(data="samples"), "--out", "samples", exits=2)
    assert "for one of the samples" in said
