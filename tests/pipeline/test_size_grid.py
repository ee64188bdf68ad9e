"""The size grid: by default, `Engine` pads calls of many shapes up to a few."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from support import graphs
from trtbuild.accuracy.cpu.session import Session
from trtbuild.engine.runtime.bucket_picker import BucketPicker
from trtbuild.engine.runtime.loaded_plan import MAX_SHAPES
from trtbuild.graph.io import files
from trtbuild.profiles.optimization import count_shapes, holds
from trtbuild.profiles.size_grid import MOST_SHAPES, grid_of
from trtbuild.recipe.schema.model import Span
from trtbuild.records.manifest import Manifest

NAMES = st.sampled_from("abc")
PROFILE = {"batch": [1, 16, 32], "length": [8, 128, 512]}
MASKED = """m = Cast<to=1>(attention_mask) w = Unsqueeze(m, two) kept = Mul(x, w)
            total = ReduceSum(kept, one) y = Add(x, total)"""
BRANCHED = """top = ReduceMax<keepdims=0>(x) is_large = Greater(top, large)
              y = If<then_branch = a () => (float[batch, length, 4] t) { t = Tanh(x) },
                     else_branch = b () => (float[batch, length, 4] e) { e = Tanh(x) }>(is_large)"""


def built(project, body=MASKED, profile=PROFILE, **keys):
    text = f"""(float[batch, length, 4] x, int32[batch, length] attention_mask)
               => (float[batch, length, 4] y) {{ {body} }}"""
    axes = {"one": graphs.ints(1), "two": graphs.ints(2)}
    proto = graphs.model(text, large=np.float32(2.5), **axes)
    summary = project.run("build", project.onnx_recipe(proto, profiles=[profile], **keys)).stdout
    return Manifest.read(project.folder / "build" / "net.json"), summary


def shapes_at(batch, length):
    return {"x": (batch, length, 4), "attention_mask": (batch, length)}


@st.composite
def spans(draw):
    step, low = draw(st.sampled_from([1, 1, 14, 32])), draw(st.integers(0, 64))
    opt, high = sorted(low + step * draw(st.integers(1, 600)) for _ in range(2))
    return Span(min=low, opt=opt, max=high, step=step)


@given(st.dictionaries(NAMES, spans(), min_size=1), st.sets(NAMES))
def test_a_grid_fits_its_profile_and_the_engine(profile, padded):
    grid = grid_of(profile, padded, MOST_SHAPES)
    others = count_shapes({name: span for name, span in profile.items() if name not in grid})
    assert not grid or others * math.prod(map(len, grid.values())) <= MOST_SHAPES < MAX_SHAPES
    for name, sizes in grid.items():
        assert name in padded and profile[name].opt in sizes and sizes == sorted(set(sizes))
        assert all(holds(profile, {name: size}) for size in sizes)


def test_every_call_of_real_text_lands_on_a_warm_shape(project):
    manifest, summary = built(project)
    picker = BucketPicker.of(manifest)
    warm = {shapes["x"] for shapes in picker.unpadded_shapes()}
    assert len(warm) <= MOST_SHAPES and len(manifest.profiles) == 2
    growth = []
    for batch, length in itertools.product(range(1, 17), range(12, 201)):
        shape = picker.fit(shapes_at(batch, length)).shapes.get("x", (batch, length, 4))
        assert shape in warm
        growth.append(shape[0] * shape[1] / (batch * length))
    assert min(growth) == 1 and np.mean(growth) < 1.3
    assert "`Engine` pads calls in profile 0 up to" in summary


def test_a_call_is_not_padded_if_that_wastes_too_much(project):
    manifest, _ = built(project)
    (grid,) = manifest.padding.grids
    costly = {"grids": (grid.model_copy(update={"most_added": 100}),)}
    picker = BucketPicker.of(
        manifest.model_copy(update={"padding": manifest.padding.model_copy(update=costly)})
    )
    assert picker.fit(shapes_at(16, 127)).shapes["x"] == (16, 128, 4)
    assert not picker.fit(shapes_at(16, 129)).shapes


def test_no_call_is_padded_beyond_the_sizes_that_were_checked(project):
    profile = {"batch": 1, "length": [8, 128, 1 << 16]}
    manifest, _ = built(project, profile=profile, verify={"max_gflops": 2e-5})
    (grid,) = manifest.padding.grids
    assert grid.sizes["length"][-1] <= manifest.padding.largest["length"] < 2000
    assert not BucketPicker.of(manifest).fit(shapes_at(1, 2001)).shapes


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        ("mean = ReduceMean(x, one) y = Sub(x, mean)", {}),
        (BRANCHED, {}),
        (MASKED, {"builder": {"size_grid": False}}),
        (MASKED, {"profile": {"batch": [1, 2, 4], "length": [1, 8, 16]}}),
    ],
    ids=["padding changes the result", "control flow", "turned off", "few shapes"],
)
def test_no_grid(project, body, keys):
    manifest, summary = built(project, body, **keys)
    assert not BucketPicker.of(manifest).fit(shapes_at(3, 11)).shapes
    assert "size grid" not in summary and "never padded" not in summary


@pytest.mark.gpu
def test_engine_pads_new_shapes_and_not_a_steady_one(project):
    import torch

    built(project)
    engine = trtbuild.Engine("build/net.plan", warm_up=True)
    source, plan = Session(files.load(project.folder / "net.onnx")), engine._caller.plan
    warm = set(plan.shapes)

    def call(batch, length):
        mask = np.arange(length) < np.random.default_rng(0).integers(1, length, (batch, 1))
        inputs = {"x": graphs.normal(batch, length, 4), "attention_mask": mask.astype(np.int32)}
        on_gpu = {name: torch.tensor(values).cuda() for name, values in inputs.items()}
        for result in (engine(inputs)["y"], engine(on_gpu)["y"].cpu()):
            np.testing.assert_allclose(result, source(inputs)["y"], atol=1e-3)

    for batch, length in itertools.product((1, 9, 31), (9, 100, 257, 511)):
        call(batch, length)
    assert set(plan.shapes) == warm
    for _ in range(10):
        call(9, 101)
    assert set(plan.shapes) - warm == {tuple(shapes_at(9, 101).values())}
