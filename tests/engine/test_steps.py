"""A size off the profile's `step` is refused by the graph itself, and by `Engine` in words."""

import re
import shutil

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from support import graphs, rewriting
from trtbuild.engine.runtime.validation import InputValidator
from trtbuild.graph.io.skeleton import Skeleton
from trtbuild.passes.framework import Context
from trtbuild.passes.registry import PASSES
from trtbuild.passes.runner import run_passes
from trtbuild.profiles.buckets import list_buckets, smallest_call
from trtbuild.profiles.optimization import check_profiles, holds, plan_profiles
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest, PlanProfile
from trtbuild.targets.target import resolve

EIGHTS = {"min": 8, "opt": 16, "max": 64, "step": 8}
BY_PARITY = """(float[1, length] x) => (float[1, length] y) {
    shape = Shape(x)
    size = Gather(shape, one)
    rest = Mod(size, eight)
    is_whole = Equal(rest, zero)
    y = If<then_branch = a () => (float[1, length] p) { p = Relu(x) },
           else_branch = b () => (float[1, length] q) { q = Neg(x) }>(is_whole)
}"""


def span(low, steps, step):
    return Span(min=low, opt=low, max=low + steps * step, step=step)


def spec(name, *shape, dtype="float32", **fields):
    return TensorSpec(name=name, dtype=dtype, shape=shape, **fields)


def accepts(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model, options)
    try:
        session.run(None, feed)
    except Exception as error:
        assert "size_must_be_on_the_profile_step" in str(error)
        return False
    return True


def verdicts(text, inputs, profiles, feed):
    """Whether the guarded graph takes a call, and whether `Engine`'s validator does."""
    graph = graphs.graph(text)
    enforce = [each for each in PASSES if each.name == "enforce_steps"]
    run_passes(graph, enforce, Context(resolve("rtx"), inputs, profiles))
    by_graph = accepts(Skeleton.of(graph).model.SerializeToString(), feed)
    try:
        InputValidator(inputs, [PlanProfile(dimensions=each) for each in profiles])(feed)
    except trtbuild.RecipeError:
        return by_graph, False
    return by_graph, True


def build_by_parity(project, **keys):
    constants = {"zero": np.int64(0), "one": np.int64(1), "eight": np.int64(8)}
    model = graphs.model(BY_PARITY, **constants)
    project.run("build", project.onnx_recipe(model, profiles=[{"length": EIGHTS}], **keys))


def test_the_graph_rejects_the_sizes_whose_branch_was_dropped(project):
    build_by_parity(project)
    taken = [n for n in range(8, 34) if accepts("build/net.onnx", {"x": graphs.normal(1, n)})]
    assert taken == [8, 16, 24, 32]

    manifest = Manifest.read(project.folder / "build/net.json")
    assert [str(each) for each in manifest.bindings.outputs] == ["y: float32[1, length]"]
    with pytest.raises(trtbuild.RecipeError, match=r"`length` of input `x` is 12(.|\n)*8 or 16"):
        InputValidator(manifest.bindings.inputs, manifest.profiles)({"x": graphs.normal(1, 12)})


def test_a_traced_model_is_guarded_too(project):
    project.write(
        "net.py",
        """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                return x.relu() if x.shape[1] % 8 == 0 else -x
        """,
    )
    keys = {"inputs": {"x": {"shape": [1, "length"]}}, "profiles": [{"length": EIGHTS}]}
    project.run("export", project.recipe(model={"torch": "net.py:Net"}, precision="fp16", **keys))
    assert accepts("build/net.onnx", {"x": graphs.normal(1, 24)})
    assert not accepts("build/net.onnx", {"x": graphs.normal(1, 12)})


SPANS = st.builds(span, st.integers(1, 6), st.integers(0, 4), st.integers(1, 4))


@given(st.lists(st.fixed_dictionaries({"h": SPANS, "w": SPANS}), min_size=1, max_size=3), st.data())
def test_within_any_range_exactly_the_profiles_sizes_are_taken(profiles, data):
    chosen = data.draw(st.sampled_from(profiles))
    sizes = {name: data.draw(st.integers(each.min, each.max)) for name, each in chosen.items()}
    text = "(float[h, w] x) => (float[h, w] y) { y = Neg(x) }"
    feed = graphs.normal(sizes["h"], sizes["w"])
    is_held = any(holds(profile, sizes) for profile in profiles)
    assert verdicts(text, [spec("x", "h", "w")], profiles, {"x": feed}) == (is_held, is_held)


@pytest.mark.parametrize(
    ("shape", "profile", "good", "bad"),
    [
        ((1, "4 * n"), {"n": span(1, 8, 1)}, (1, 8), (1, 6)),
        ((1, "n / 8"), {"n": span(16, 4, 16)}, (1, 4), (1, 5)),
        (("new", "past + new"), {"new": span(1, 3, 1), "past": span(0, 4, 4)}, (3, 7), (3, 8)),
    ],
)
def test_sizes_that_are_arithmetic(shape, profile, good, bad):
    text, inputs = "(float[a, b] x) => (float[a, b] y) { y = Neg(x) }", [spec("x", *shape)]
    assert verdicts(text, inputs, [profile], {"x": graphs.normal(*good)}) == (True, True)
    assert verdicts(text, inputs, [profile], {"x": graphs.normal(*bad)}) == (False, False)


def test_the_values_of_a_shape_tensor():
    text = "(float[1] x, int64[1] size) => (float[n] y) { y = Expand(x, size) }"
    inputs = [spec("x", 1), spec("size", 1, dtype="int64", values=("n",))]
    for size, is_held in [(6, True), (7, False)]:
        feed = {"x": graphs.normal(1), "size": graphs.ints(size)}
        assert verdicts(text, inputs, [{"n": span(2, 4, 2)}], feed) == (is_held, is_held)


def test_a_step_that_no_input_shows_is_refused():
    with pytest.raises(trtbuild.RecipeError, match=r"`h` has a step, but the plan sees only"):
        check_profiles([spec("x", "h * w")], [{"h": span(2, 4, 2), "w": span(2, 4, 2)}])


def test_a_graph_with_no_step_is_left_alone():
    graph = graphs.graph("(float[n] x) => (float[n] y) { y = Neg(x) }")
    rewriting.assert_untouched("enforce_steps", graph)


@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("float", "y = ReduceSum<keepdims = 0>(x)"),
        ("uint8[1, length]", "t = Abs(x) y = Cast<to = 2>(t)"),
        ("bool[1, length]", "t = Neg(x) y = Less(x, t)"),
        ("int64[1]", "y = ArgMax<axis = 1, keepdims = 0>(x)"),
    ],
)
@pytest.mark.parametrize("run", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_every_kind_of_output_carries_the_test(project, output, nodes, run):
    model = graphs.model(f"(float[1, length] x) => ({output} y) {{ {nodes} }}")
    profiles = [{"length": EIGHTS}, {"length": {"min": 65, "opt": 68, "max": 71, "step": 3}}]
    project.run("build", project.onnx_recipe(model, profiles=profiles))
    kept_by_tensorrt = rb"size_must_be_on_the_profile_step\S* reshaping failed"
    assert re.search(kept_by_tensorrt, (project.folder / "build/net.plan").read_bytes())
    for size, is_held in [(12, False), (24, True), (66, False), (71, True)]:
        feed = {"x": graphs.normal(1, size)}
        assert (runs_alone(feed) if run else accepts("build/net.onnx", feed)) == is_held


def runs_alone(feed):
    """Without its manifest, only TensorRT can refuse the call."""
    try:
        trtbuild.Engine(shutil.copy("build/net.plan", "alone.plan"))(feed)
    except trtbuild.TrtbuildError:
        return False
    return True


@pytest.mark.gpu
@pytest.mark.parametrize("buckets", ["off", {"length": [16, 64]}])
def test_engine_and_the_bare_plan_refuse_it(project, buckets):
    build_by_parity(project, builder={"buckets": buckets})
    engine, x = trtbuild.Engine("build/net.plan"), graphs.normal(1, 24)
    with pytest.raises(trtbuild.RecipeError, match="only in steps of 8"):
        engine(x=graphs.normal(1, 12))
    assert np.array_equal(engine(x=x)["y"], np.maximum(x, 0))
    assert runs_alone({"x": x}) and not runs_alone({"x": graphs.normal(1, 12)})


def test_a_bucket_is_padded_from_sizes_on_the_step():
    profiles = [{"length": Span(**EIGHTS)}]
    buckets = list_buckets({"length": (16, 64)}, profiles, ["length"])
    assert [each.pads_from for each in buckets] == [{"length": 8}, {"length": 24}]
    planned = plan_profiles(profiles, buckets, specialize=False)
    measured = planned[-1].model_copy(update={"pads_from": {"length": 33}})
    assert smallest_call(measured, planned) == (0, {"length": 40})
