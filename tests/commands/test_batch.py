import json
import os
import shutil
import subprocess
import sys

import pytest

MODEL = {"onnx": "net.onnx"}
PRECISIONS = {"precision": ["fp32", "fp16"]}


def outcomes(project, *arguments, exits=0):
    return json.loads(project.run(*arguments, "--json", exits=exits).stdout)


def test_one_that_fails_does_not_stop_the_rest(project):
    project.write("typo.yaml", "modle: {}")
    project.onnx_recipe(stem="strict", precision="fp16", verify={"tolerance": 0, "max_trials": 0})
    project.onnx_recipe()
    found = outcomes(project, "export", "strict.yaml", "typo.yaml", "net.yaml", exits=2)
    codes = [(each["name"], each["exit_code"]) for each in found]
    assert codes == [("strict", 1), ("typo", 2), ("net", 0)]
    assert found[1]["error"] == {
        "what": "unknown key `modle`",
        "where": "typo.yaml:1",
        "fix": "did you mean `model`?",
    }
    assert sorted(path.name for path in project.folder.glob("build/*")) == ["net.json", "net.onnx"]


def test_a_listing_feeds_a_job_matrix(project):
    project.recipe(model=MODEL, matrix=PRECISIONS)
    assert project.run("build", "net.yaml", "--list").stdout == "net-fp32\nnet-fp16\n"
    (line,) = project.run("build", "net.yaml", "--list", "--json").stdout.splitlines()
    assert json.loads(line) == [
        {"recipe": "net.yaml", "name": f"net-{each}", "target": "auto", "precision": each}
        for each in ("fp32", "fp16")
    ]
    project.run("build", "net.yaml", "absent.yaml", "--list", exits=2)


def test_only_takes_names_and_patterns(project):
    files = project.recipe(model=MODEL, matrix=PRECISIONS), project.recipe("other", model=MODEL)
    listing = project.run("build", *files, "--list", "--only", "*16", "--only", "other").stdout
    assert listing.split() == ["net-fp16", "other"]
    assert "`net-fp16`" in project.error("build", *files, "--only", "net-f16", exits=2)


def test_set_overrides_a_key(project):
    recipe = project.onnx_recipe()
    manifest = project.result("export", recipe, "--set", "name=1.10", "--set", "profiles.0.batch=2")
    assert manifest["name"] == "1.10"
    assert manifest["profiles"][0]["dimensions"]["batch"]["max"] == 2
    assert "KEY=VALUE" in project.error("export", recipe, "--set", "precision", exits=2)


def test_two_recipes_never_share_their_files(project):
    project.onnx_recipe()
    project.recipe("twin", extends="net.yaml", name="NET")
    found = outcomes(project, "build", "--check", "net.yaml", "./net.yaml", "twin.yaml", exits=2)
    assert [each["exit_code"] for each in found] == [0, 2]
    assert "net.yaml is also named `net`" in found[1]["error"]["what"]


def test_an_error_says_which_of_a_matrix_it_is_about(project):
    project.onnx_recipe(matrix={"data": ["random", "absent"]})
    assert "error in net-absent: " in project.error("build", "--check", "net.yaml", exits=2)


def test_a_report_never_takes_a_recipes_place(project):
    first, second = project.onnx_recipe(), project.onnx_recipe(stem="other")
    before = first.read_bytes()
    project.run("build", "--junit", first, second, exits=2)
    assert first.read_bytes() == before
    assert "cannot write" in project.error("build", second, "--junit", first / "x.xml", exits=2)


def test_a_json_recipe_with_a_format_key_is_not_taken_for_a_manifest(project):
    recipe = {"model": {"onnx": "net.onnx"}, "postprocess": {"nms": {"format": "yolov8"}}}
    project.write("detector.json", json.dumps(recipe))
    assert project.run("build", "detector.json", "--list").stdout == "detector\n"


def moved_output_folder(project):
    project.run("build", project.onnx_recipe(precision="fp16"))
    shutil.move("build", "elsewhere")
    for name in ("net.yaml", "net.onnx", os.environ["TRTBUILD_CACHE_DIR"]):
        shutil.move(name, f"{name}.gone")
    return "elsewhere/net.json"


@pytest.mark.no_gpu
def test_a_manifest_stands_for_its_recipe(project):
    assert "needs an NVIDIA GPU" in project.error("verify", moved_output_folder(project), exits=4)


@pytest.mark.gpu
def test_an_output_folder_alone_is_verified(project):
    manifest = moved_output_folder(project)
    assert project.result("verify", manifest)["accuracy"][-1]["status"] == "passed"
    project.run("verify", manifest, "--set", "verify.tolerance=1e-12", exits=1)


@pytest.mark.parametrize(
    ("environment", "has_colour"),
    [({}, False), ({"FORCE_COLOR": "1"}, True), ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False)],
)
def test_colour_is_for_terminals_that_want_it(project, monkeypatch, environment, has_colour):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (environment | {"TERM": "xterm"}).items():
        monkeypatch.setenv(name, value)
    output = project.run("export", project.onnx_recipe()).output
    assert ("\x1b[32m" in output, "\x1b" in output) == (has_colour, bool(environment))


def test_a_name_that_the_output_cannot_encode_is_escaped(project):
    project.onnx_recipe(name="\u6a21\u578b")
    command = [sys.executable, "-m", "trtbuild", "build", "net.yaml", "--check"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert subprocess.check_output(command, env=environment).strip() == rb"\u6a21\u578b: valid"
