"""Each form of Python control flow builds, and is right on inputs that the build did not see."""

import numpy as np
import onnx
import pytest
import torch

from support import built, flows, modules
from support.project import statuses


def build(project, body, **keys):
    keys = {"inputs": flows.INPUTS, "profiles": flows.PROFILES} | keys
    return project.result("build", modules.recipe(project, flows.source(body), **keys))


def unseen_inputs():
    random = np.random.default_rng(1)
    for scale, shift in [(1, 0), (0.1, 0), (0.01, 0.55), (3, 0), (1, 4), (1, -4), (1, 0.5)]:
        for shape in [(1, 1, 4), (3, 7, 4), (4, 12, 4)]:
            yield (random.standard_normal(shape) * scale + shift).astype(np.float32)


def assert_right(project, run, tolerance):
    scope = {}
    exec((project.folder / "net.py").read_text(encoding="utf-8"), scope)
    for x in unseen_inputs():
        with torch.no_grad():
            expected = scope["Net"]()(torch.tensor(x))
        expected = expected if isinstance(expected, tuple) else [expected]
        for actual, wanted in zip(run({"x": x}).values(), expected, strict=True):
            limit = tolerance * (float(wanted.abs().max()) + 0.01)
            np.testing.assert_allclose(actual, wanted.numpy(), rtol=0, atol=limit)


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", flows.CONVERTED)
def test_builds_and_is_right(project, name):
    ops, body = flows.CONVERTED[name]
    manifest = build(project, body)
    assert " ".join(each["op"] for each in manifest["control_flow"]) == ops
    assert all(len(each["sides"]) == 2 or each["trips"][1:] for each in manifest["control_flow"])
    assert (project.folder / "build" / "net.plan").read_bytes()[1:4] == b"trt"
    assert_right(project, built.emulation(), 1e-5)


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", flows.OF_EACH_KIND)
def test_builds_in_fp16(project, name):
    manifest = build(project, flows.CONVERTED[name][1], precision="fp16")
    assert statuses(manifest)["precision"] == "passed"
    assert_right(project, built.emulation(), 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", flows.CONVERTED)
def test_is_right_on_the_gpu(project, name, precision):
    manifest = build(project, flows.CONVERTED[name][1], precision=precision)
    assert statuses(manifest)["engine"] == "passed"
    assert_right(project, built.engine(), 2e-2)


@pytest.mark.parametrize("checks", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["if_with_layers", "early_exits", "while_in_a_branch"])
def test_an_if_stays_an_if_at_a_fixed_shape(project, name, checks):
    inputs = {"x": {"shape": [2, 3, 4]}}
    manifest = build(project, flows.CONVERTED[name][1], inputs=inputs, profiles=[])
    assert "If" in {node.op_type for node in onnx.load("build/net.onnx").graph.node}
    assert statuses(manifest)["engine" if checks == "gpu" else "passes"] == "passed"
