"""A shape's CUDA graph stays right while its execution context runs other shapes."""

import os
import random

import numpy as np
import pytest

import trtbuild
from support import built, graphs
from support.graphs import normal
from trtbuild.accuracy.metrics import relative_error
from trtbuild.targets.target import resolve

pytestmark = pytest.mark.gpu

SIZE_AS_A_NUMBER = """(float[batch, length] x) => (float[batch, length] y) {
    size = Shape<start = 1>(x) count = Cast<to = 1>(size) y = Div(x, count) }"""
MASKED_ATTENTION = """(float[batch, 16, length, 64] x, bool[batch, 1, length, length] mask)
    => (float[batch, 16, length, 64] y) {
    keys = Transpose<perm = [0, 1, 3, 2]>(x) scores = MatMul(x, keys)
    bias = Where(mask, zero, hidden) masked = Add(scores, bias)
    weights = Softmax(masked) y = MatMul(weights, x) }"""


def worst_error(project, model, inputs_at, **keys):
    """Call one engine with many shapes in random order, so that graphs replay among captures."""
    profiles = [{"batch": [1, 1, 8], "length": [1, 16, 128]}]
    builder = {"specialize": False, "size_grid": False}
    trtbuild.build(project.onnx_recipe(model, profiles=profiles, builder=builder, **keys))
    engine, reference = built.engine(), built.emulation()
    calls = {(b, n): inputs_at(b, n) for b in (2, 5, 7) for n in (3, 20, 40, 64, 96, 112, 128)}
    expected = {shape: reference(inputs)["y"] for shape, inputs in calls.items()}
    order = [shape for shape in calls for _ in range(8)]
    random.Random(0).shuffle(order)
    errors = [relative_error(engine(calls[shape])["y"], expected[shape]) for shape in order]
    assert all(each.graphs for each in engine._caller.plan.shapes.values())
    return np.max(errors)


def test_a_size_that_is_used_as_a_number(project):
    model = graphs.model(SIZE_AS_A_NUMBER)
    assert worst_error(project, model, lambda batch, length: {"x": normal(batch, length)}) < 1e-5


def test_attention_that_skips_the_blocks_which_its_mask_hides(project):
    def inputs_at(batch, length):
        mask = np.tile(np.tri(length, dtype=bool), (batch, 1, 1, 1))
        return {"x": normal(batch, 16, length, 64, scale=0.3), "mask": mask}

    model = graphs.model(MASKED_ATTENTION, zero=np.float32(0), hidden=np.float32(-np.inf))
    inputs = {"x": {"range": [-1, 1]}}
    assert worst_error(project, model, inputs_at, precision="fp16", inputs=inputs) < 0.01


def test_the_engine_check_fails_a_graph_that_reads_its_sizes_from_the_context(project, monkeypatch):
    if not resolve("auto").has("shared_contexts"):
        pytest.skip("only TensorRT-RTX shares a context between CUDA graphs")
    model = graphs.model(MASKED_ATTENTION, zero=np.float32(0), hidden=np.float32(-np.inf))
    recipe = project.onnx_recipe(
        model,
        precision="fp16",
        inputs={"x": {"range": [-1, 1]}},
        profiles=[{"batch": [1, 2, 8], "length": [1, 16, 128]}],
    )
    project.run("build", recipe)
    # The worker process imports this when it starts, and then takes no snapshots.
    (faulty := project.folder / "faulty").mkdir()
    (faulty / "sitecustomize.py").write_text(
        "from trtbuild.engine.runtime import cuda_graphs\n"
        "cuda_graphs._freeze_host_reads = lambda *_: None\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(faulty), prepend=os.pathsep)
    assert "`Engine` after a smaller call" in project.error("verify", recipe, exits=1)
