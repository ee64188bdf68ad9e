"""An optional step that breaks the build is found, left out and named."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from trtbuild.diagnosis.minimizing import Condition, fewest_sufficient
from trtbuild.passes import registry
from trtbuild.passes.registry import PASSES
from trtbuild.pipeline.stages import plan


def append(graph, op, *inputs, **fields):
    last = graph.outputs[0]
    middle = last.inputs[0].outputs[0] = gs.Variable("middle", last.dtype, last.shape)
    graph.nodes.append(gs.Node(op, "added", inputs=[middle, *inputs], outputs=[last], **fields))


def wrong(graph, context):
    append(graph, "Mul", gs.Constant("two", np.float32([2])))


def crashing(graph, context):
    raise IndexError("no such axis")


def unbuildable(graph, context):
    """Adds a zero that comes from a tensor of more axes than TensorRT has."""
    (x,), op = graph.inputs, lambda *a, **k: graph.layer(op=a[0], inputs=a[1:], outputs=["t"], **k)
    (deep,) = op("Unsqueeze", x, np.arange(2, 12))
    (total,) = op("ReduceMax", deep, attrs={"keepdims": 0})
    append(graph, "Add", *op("Sub", total, total))
    graph.toposort()


@pytest.fixture(autouse=True)
def expecting_recovery(project):
    project.expects_recovery = True


@pytest.fixture
def spoil(monkeypatch):
    def spoil(name, run):
        passes = [replace(each, run=run) if each.name == name else each for each in PASSES]
        monkeypatch.setattr(registry, "PASSES", passes)

    return spoil


@pytest.mark.parametrize(
    ("name", "fault", "precision", "reason"),
    [
        ("select_early", wrong, "fp32", "the passes stage is wrong"),
        ("select_early", wrong, "fp16", "the precision stage is wrong"),
        ("cleanup", crashing, "fp32", "IndexError: no such axis"),
    ],
)
def test_a_faulty_pass_is_left_out(project, spoil, name, fault, precision, reason):
    spoil(name, fault)
    recipe = project.onnx_recipe(precision=precision)
    manifest = trtbuild.export(recipe)
    assert [each.name for each in manifest.left_out] == [name]
    assert reason in manifest.left_out[0].reason
    assert f"optional `{name}`" in manifest.warnings[-1]
    assert not manifest.recipe["passes"]["skip"]
    spoil(name, lambda *_: pytest.fail("a rebuild tried it again"))
    assert trtbuild.export(recipe) == manifest


def test_a_pass_whose_graph_tensorrt_refuses(project, spoil):
    spoil("select_early", unbuildable)
    manifest = trtbuild.build(project.onnx_recipe())
    assert [each.name for each in manifest.left_out] == ["select_early"]
    assert len(manifest.profiles) == 2


def test_exact_profiles_that_tensorrt_refuses(project, monkeypatch):
    attempt = plan.attempt

    def spoilt(job, timeout):
        (project.folder / "empty.onnx").touch()
        unreadable = job.model_copy(update={"onnx": project.folder / "empty.onnx"})
        return attempt(unreadable if len(job.profiles) > 1 else job, timeout)

    monkeypatch.setattr(plan, "attempt", spoilt)
    manifest = trtbuild.build(project.onnx_recipe())
    assert [each.name for each in manifest.left_out] == ["exact profiles"]
    assert len(manifest.profiles) == 1


def test_a_needed_pass_is_never_left_out(project, spoil):
    spoil("dtypes", wrong)
    with pytest.raises(trtbuild.AccuracyError, match="the passes stage is wrong"):
        trtbuild.export(project.onnx_recipe())


@given(
    st.permutations("abcdefghi"),
    st.sets(st.sampled_from("abcdefghi"), min_size=1),
    st.integers(1, 4),
)
def test_bisection_finds_just_the_culprits(suspects, culprits, at_once):
    suffice = replace(Condition.serial(culprits.issubset), at_once=at_once)
    assert set(fewest_sufficient(tuple(suspects), suffice)) == culprits


def test_any_other_test_fails_if_a_pass_is_dropped(project, spoil):
    spoil("select_early", crashing)
    trtbuild.export(project.onnx_recipe())
    with pytest.raises(AssertionError, match="select_early"):
        replace(project, expects_recovery=False).assert_nothing_was_dropped()
