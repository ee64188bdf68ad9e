"""The engine check, and `verify`."""

import shutil
from collections import defaultdict
from itertools import groupby

import pytest

from support import graphs
from support.project import statuses
from trtbuild.engine.gpu import find_gpu
from trtbuild.targets.target import resolve


@pytest.mark.no_gpu
def test_without_a_gpu_the_plan_is_not_run_and_says_so(project):
    recipe = project.onnx_recipe()
    assert "the plan was not run" in project.run("build", recipe).stdout
    assert statuses(project.result("build", recipe))["engine"] == "not run"


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "command",
    [["verify"], ["bench"], ["build", "--tune"], ["build", "--set", "verify.require_engine=true"]],
)
def test_what_needs_a_gpu_exits_4(project, command):
    assert "needs an NVIDIA GPU" in project.error(*command, project.onnx_recipe(), exits=4)
    assert not (project.folder / "build").exists()


@pytest.mark.gpu
def test_runs_every_profile_growing_and_shrinking(project):
    recipe = project.onnx_recipe(profiles=[{"batch": [1, 4, 8]}, {"batch": [9, 16, 32]}])
    project.run("build", recipe)
    manifest = project.result("verify", recipe)
    engine = manifest["accuracy"][-1]
    assert engine["status"] == "passed"
    runs = defaultdict(list)
    for case in engine["cases"]:
        runs[case["runner"]].append((case["plan_profile"], case["sizes"]["batch"]))
    sizes = [size for (profile, size), _ in groupby(runs["polygraphy"]) if profile == 0]
    assert sizes == [1, 3, 4, 8, 4, 3, 1]
    assert set(runs["Engine"]) == set(runs["polygraphy"]) - {(0, 4), (1, 16)}
    assert {(2, 4), (3, 16)} <= set(runs["Engine"])
    if manifest["target"].startswith("rtx"):
        assert runs["Engine after a smaller call"] == [(0, 8), (1, 32)]
        assert runs["Engine with specialized kernels"] == [(0, 1), (0, 8), (1, 9), (1, 32)]


@pytest.mark.gpu
def test_bfloat16_bindings(project):
    recipe = project.onnx_recipe(precision="bf16", bindings={"float32": "bfloat16"})
    assert statuses(project.result("build", recipe))["engine"] == "passed"


@pytest.mark.gpu
def test_a_plan_from_other_weights_fails(project):
    recipe = project.onnx_recipe()
    other = project.onnx_recipe(graphs.dense(seed=7), "other", profiles=[{"batch": [1, 4, 8]}])
    project.run("build", recipe, other)
    message = project.error("verify", recipe, "--plan", "build/other.plan", exits=1)
    assert "the engine stage is wrong" in message


@pytest.mark.gpu
def test_the_output_folder_alone_is_enough(project):
    project.run("build", project.onnx_recipe(precision="fp16"))
    shutil.move("build", "elsewhere")
    for name in ("net.onnx", "net.yaml"):
        (project.folder / name).unlink()
    assert statuses(project.result("verify", "elsewhere/net.json"))["engine"] == "passed"


@pytest.mark.gpu
@pytest.mark.parametrize("length", [0, 200])
def test_a_damaged_plan_is_refused(project, length):
    recipe, plan = project.onnx_recipe(), project.folder / "build" / "net.plan"
    project.run("build", recipe)
    plan.write_bytes(plan.read_bytes()[:length])
    assert "net.plan" in project.error("verify", recipe, exits=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "option",
    [
        {"refit": True},
        {"strip_weights": True},
        {"weight_streaming": True},
        {"sparsity": True, "aux_streams": 2, "optimization_level": 5, "workspace": "1GiB"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_plans_built_with_options_are_right(project, option):
    unsupported = resolve("auto").flavor == "rtx" and find_gpu().compute_capability == "9.0"
    if unsupported and option.keys() & {"refit", "strip_weights"}:
        pytest.skip("this builds for the GPU at hand, which TensorRT-RTX does not support")
    manifest = project.result("build", project.onnx_recipe(builder=option))
    assert statuses(manifest)["engine"] == "passed"
