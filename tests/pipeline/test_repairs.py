"""A fault of TensorRT's in a right graph is located, and repaired by another form of its nodes."""

import json

import numpy as np
import onnx
import pytest
import yaml

import trtbuild
from support import graphs, modules
from support.graphs import normal
from support.project import statuses
from trtbuild import machine
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.pipeline.repair import trials
from trtbuild.pipeline.stages import plan

WARPS = """
    class Net(nn.Module):
        def warp(self, image, shift):
            grid = torch.cat([shift[:, :1] / 7.5, shift[:, 1:] / 3.5], 1)
            grid = grid + torch.linspace(-1, 1, 256).view(1, 2, 8, 16)
            grid = grid.permute(0, 2, 3, 1)
            return F.grid_sample(image, grid, padding_mode="border", align_corners=True)

        def forward(self, pair, shifts, gate):
            one, two = pair[:, :3], pair[:, 3:]
            left, right = self.warp(one, shifts[:, :2]), self.warp(two, shifts[:, 2:])
            share = gate.sigmoid()
            blend = left * share + right * (1 - share)
            return blend, torch.cat([one, two, left, right, gate, shifts], 1)"""
LAYERS = """(float[batch, 4, 8, 16] x) => (float[batch, 4, 8, 16] y) {
    [grouped] a = Conv<group = 2, pads = [1, 1, 1, 1]>(x, kernel, bias)
    [gate] b = Sigmoid(a)
    [gated] c = Mul(a, b)
    [dense] d = MatMul(c, w)
    [last] y = Tanh(d)
}"""


def layers(project, **keys):
    weights = {"kernel": normal(4, 2, 3, 3, scale=0.3), "bias": normal(4), "w": normal(16, 16) / 4}
    model = graphs.model(LAYERS, **weights)
    return project.onnx_recipe(model, profiles=[{"batch": [1, 2, 4]}], **keys)


def test_each_form_keeps_the_function_and_builds(project):
    forms = {"grouped": "rewrite", "gate": "barrier", "dense": "rewrite", "last": "fp32"}
    forms["gated"] = "copy"
    manifest = project.result("build", layers(project, precision="fp16", repairs=forms))
    changes = manifest["passes"][-1]["changes"]
    assert changes == ["rewrite (2)", "barrier (1)", "fp32 (1)", "copy (1)"]
    assert (statuses(manifest)["precision"], manifest["repairs"]) == ("passed", [])
    graph = files.load(project.folder / "build" / "net.onnx")
    ops = graphs.ops(graph)
    assert (ops["Conv"], ops["MatMul"], ops["ReduceMax"]) == (3, 0, 1)
    assert walk.is_dtype(next(n for n in graph.nodes if n.op == "Tanh").inputs[0], np.float32)


@pytest.mark.parametrize("forms", [{"absent": "barrier"}, {"gate": "rewrite"}])
def test_a_repair_that_cannot_apply_is_an_error(project, forms):
    error = project.error("export", layers(project, repairs=forms), exits=2)
    assert f"no node `{next(iter(forms))}`" in error and "net.yaml:" in error


@pytest.fixture
def many_cores(monkeypatch):
    """Makes the search run its trials in parallel."""
    monkeypatch.setattr(machine, "cores", lambda: 8)


def test_a_crash_of_the_builder_is_repaired(project, many_cores):
    """TensorRT-RTX 1.7 fails in its compiler on two warps that are blended and stacked."""
    channels = {"pair": 6, "shifts": 4, "gate": 1}
    inputs = {name: {"shape": [1, count, 8, 16]} for name, count in channels.items()}
    recipe = modules.recipe(project, WARPS, inputs, [])
    project.expects_recovery = True
    summary = project.run("build", recipe).output
    stored = (project.folder / "build" / "net.json").read_text()
    if not (repairs := json.loads(stored)["repairs"]):
        pytest.skip("this TensorRT builds the graph as it is")
    assert {each["form"] for each in repairs} == {"barrier"}
    assert "net.py:" in repairs[0]["origin"]["line"] and str(project.folder) not in stored
    lines = [line.strip() for line in summary.splitlines()]
    pasted = yaml.safe_load("\n".join(lines[lines.index("repairs:") + 1 :][: len(repairs)]))
    again = project.result("build", modules.recipe(project, WARPS, inputs, [], repairs=pasted))
    assert again["repairs"] == [] and again["passes"][-1]["name"] == "repairs"


@pytest.fixture
def plant(monkeypatch):
    """Give TensorRT a damaged copy of each graph, so that it makes a wrong plan of a right one."""

    def plant(damage):
        attempt = plan.attempt

        def damaged(job, timeout):
            damage(graph := files.load(job.onnx))
            files.save(graph, path := job.plan.with_name("damaged.onnx"))
            return attempt(job.model_copy(update={"onnx": path}), timeout)

        monkeypatch.setattr(plan, "attempt", damaged)
        monkeypatch.setattr(trials, "attempt", damaged)

    return plant


def when_fused(graph):
    for node in graph.nodes:
        if node.op == "Sigmoid" and any(user.op == "Mul" for user in node.outputs[0].outputs):
            node.op = "Tanh"


def always(graph):
    for node in graph.nodes:
        node.op = "Tanh" if node.op == "Sigmoid" else node.op


@pytest.mark.gpu
def test_a_wrong_fusion_gets_a_barrier(project, plant, many_cores):
    plant(when_fused)
    project.expects_recovery = True
    manifest = trtbuild.build(layers(project))
    assert [(each.node, each.form) for each in manifest.repairs] == [("gate", "barrier")]
    assert (manifest.accuracy[-1].status, manifest.left_out) == ("passed", ())


@pytest.mark.gpu
def test_a_fault_that_nothing_repairs_is_named_and_saved(project, plant):
    plant(always)
    with pytest.raises(trtbuild.AccuracyError, match="Sigmoid `gate`") as caught:
        trtbuild.build(layers(project), cache_dir=project.folder / "cache")
    (saved,) = (project.folder / "cache" / "failures").glob("*.onnx")
    assert str(saved) in str(caught.value)
    graph = onnx.load(saved).graph
    assert [node.op_type for node in graph.node] == ["Sigmoid"]
    assert f"0/{graph.input[0].name}" in np.load(saved.with_suffix(".npz"))


@pytest.mark.gpu
def test_a_model_that_amplifies_rounding_is_not_blamed_on_tensorrt(project):
    """Each of the ten steps multiplies a change in its input by about 8."""
    steps = (f"[product{n}] p{n} = MatMul(s{n}, w) s{n + 1} = Sin(p{n})" for n in range(10))
    text = f"(int32[16, 64] x) => (float[16, 64] s10) {{ s0 = Cast<to=1>(x) {' '.join(steps)} }}"
    model = graphs.model(text, w=normal(64, 64, scale=1.4))
    recipe = project.onnx_recipe(model, inputs={"x": {"range": [0, 3]}})
    with pytest.raises(trtbuild.AccuracyError, match="the model amplifies rounding") as caught:
        trtbuild.build(recipe)
    assert "the first tensor that differs" in caught.value.what
    assert "NVIDIA" not in str(caught.value)


@pytest.mark.gpu
def test_a_plan_that_tf32_makes_wrong_is_built_in_true_fp32(project):
    """The weights sum to zero, so the result holds only the digits that TF32 rounds away."""
    weights = normal(64, 64)
    text = "(float[256, 64] x) => (float[256, 64] y) { p = MatMul(x, w) y = Add(p, bias) }"
    model = graphs.model(text, w=weights - weights.mean(0), bias=normal(64))
    recipe = project.onnx_recipe(model, inputs={"x": {"range": [64, 65]}})
    project.expects_recovery = True
    manifest = trtbuild.build(recipe, "build")
    assert [each.name for each in manifest.left_out] == ["builder.tf32"]
    assert (manifest.accuracy[-1].status, manifest.repairs) == ("passed", ())
    assert statuses(project.result("verify", recipe))["engine"] == "passed"
