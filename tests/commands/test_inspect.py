import json
import shutil
from pathlib import Path

import onnx
import pytest

from support import graphs
from trtbuild.commands.inspection.plan import differences
from trtbuild.engine.gpu import find_gpu
from trtbuild.records.manifest import Gpu, Manifest
from trtbuild.targets.target import installed_release, resolve

HEADER = b'{"task": "detect"}'


def facts(project, *arguments):
    project.run("inspect", *arguments)  # the same facts must print as text
    return json.loads(project.run("inspect", *arguments, "--json").stdout)


def with_header(plan):
    Path("yolo.engine").write_bytes(len(HEADER).to_bytes(4, "little") + HEADER + plan.read_bytes())
    return "yolo.engine"


@pytest.fixture
def plan(project):
    project.run("build", project.onnx_recipe())
    return Path("build/net.plan")


def test_this_machine(project):
    found = facts(project)
    assert found["versions"]["tensorrt_rtx"] == installed_release("rtx")
    assert "build plans" in found["can"]
    assert ("run plans" in found["can"]) == bool(found["gpus"]) == bool(find_gpu())


def test_an_onnx_file_shows_what_is_rejected_and_what_is_patched(project):
    text = """(float[?,4,4] x) => (float[?,4,4] y, float[?] z) {
        [soft] y = Mish(x)
        [inverse] z = Det(y)
    }"""
    onnx.save(graphs.model(text.replace("Mish(x)", "LpNormalization(x)")), "net.onnx")
    found = facts(project, "net.onnx")
    assert (found["opset"], found["bytes"]) == (20, Path("net.onnx").stat().st_size)
    assert found["bindings"]["inputs"][0]["shape"] == [None, 4, 4]
    assert [each["node"] for each in found["rejected"]] == ["inverse"]


def test_a_target_that_is_not_installed_is_never_said_to_accept(project):
    onnx.save(graphs.dense(), "net.onnx", save_as_external_data=True, location="weights")
    found = facts(project, "net.onnx", "--target", "TensorRT-8.6")
    assert (found["target"], found["parameters"]) == ("tensorrt-8.6", 2048)
    assert found["rejected"] is found["still_rejected"] is None
    assert found["passes"] and "could not be run" in found["warnings"][0]
    assert found["bytes"] > 4 * 2048


def test_the_weights_of_constant_nodes_and_of_branches_count_as_parameters(project):
    text = """(bool c, float[3] x) => (float[3] y) {
        w = Constant<value = float[3] {1, 2, 3}>()
        y = If(c) <
            then_branch = a () => (float[3] p) <float[3] v = {4, 5, 6}> { p = Mul(x, v) },
            else_branch = b () => (float[3] q) { q = Mul(x, w) }
        >
    }"""
    onnx.save(graphs.model(text), "net.onnx")
    assert facts(project, "net.onnx")["parameters"] == 6


def test_a_plan_is_described_by_its_manifest_until_it_is_stale(project, plan):
    found = facts(project, plan)
    assert found["built_by"].startswith(f"tensorrt_rtx {installed_release('rtx')[:3]}")
    assert found["profiles"] == ["batch=1/4/8", "batch=4 (exact, from 0)"]
    assert (found["stale"], found["loads"]) == (False, find_gpu() is not None)
    assert found["obstacles"] == ([] if find_gpu() else ["this machine has no GPU"])

    recipe = Path("net.yaml").read_text()
    project.write("net.yaml", f"{recipe}precision: fp16")
    assert "net.yaml changed" in facts(project, plan)["staleness"][0]
    project.write("net.yaml", recipe)

    shutil.move("net.onnx", "kept.onnx")
    assert facts(project, plan)["stale"] is None
    onnx.save(graphs.dense(seed=5), "net.onnx")
    found = facts(project, plan)
    assert found["stale"] and "net.onnx changed" in found["staleness"][0]

    plan.write_bytes(plan.read_bytes() + b"\0")
    found = facts(project, plan)
    assert found["manifest"] is None and "another build" in found["staleness"][0]


def test_a_plan_with_a_header_and_no_manifest(project, plan):
    found = facts(project, with_header(plan))
    assert (found["header"], found["stale"]) == ({"task": "detect"}, None)
    assert found["built_by"] == f"tensorrt_rtx {installed_release('rtx')}"
    plan.write_bytes(plan.read_bytes()[:5000])
    assert "cut short" in project.run("inspect", plan, exits=2).stderr


@pytest.mark.gpu
def test_on_a_gpu_the_plan_itself_is_asked(project, plan):
    found = facts(project, with_header(plan))
    assert (found["loads"], found["profiles"]) == (True, ["x[1..8, 32]", "x[4, 32]"])
    assert found["bindings"]["outputs"][0]["shape"] == [None, 32]


ADA, ORIN = (Gpu(name="GPU", compute_capability=c, memory=0, driver="") for c in ("8.9", "8.7"))


@pytest.mark.parametrize(
    ("options", "installed", "gpu", "expected"),
    [
        ({}, "10.3.0", ADA, []),
        ({}, None, ADA, ["it needs tensorrt 10.3.0.30, which is not installed"]),
        ({}, "10.8.0", ADA, ["it needs tensorrt 10.3.0.30, and this machine has 10.8.0"]),
        ({"version_compatible": True}, "10.8.0", ADA, []),
        ({}, "10.3.0", ORIN, ["it needs compute capability 8.9, and this machine has GPU (8.7)"]),
        ({"hardware_compatibility": "ampere_plus"}, "10.3.0", ORIN, []),
    ],
)
def test_what_keeps_a_mainline_plan_from_loading(options, installed, gpu, expected):
    manifest = Manifest.model_construct(recipe={"builder": options}, gpu=ADA)
    found = differences(resolve("tensorrt-10.3"), "10.3.0.30", installed, manifest, gpu)
    assert list(found) == expected


@pytest.mark.parametrize("name", ["absent.plan", "absent.onnx", "text.onnx", "text.plan"])
def test_what_is_neither_is_refused(project, name):
    project.write("text.onnx", "hello"), project.write("text.plan", "hello")
    assert name in project.run("inspect", name, exits=2).stderr
