"""Profiles are checked before TensorRT sees them, and decide the shapes that are checked."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support import graphs, modules
from trtbuild.profiles.optimization import holds, plan_profiles
from trtbuild.profiles.points import check_points, export_sizes
from trtbuild.recipe.schema.model import Span


@st.composite
def spans(draw):
    low, step, first, second = (draw(st.integers(*r)) for r in ((0, 9), (1, 8), (0, 9), (0, 9)))
    return Span(min=low, opt=low + first * step, max=low + (first + second) * step, step=step)


profile_lists = st.lists(
    st.fixed_dictionaries({"a": spans(), "b": spans()}), min_size=1, max_size=3
)


@given(profile_lists)
def test_every_checked_shape_lies_in_its_profile(profiles):
    points = check_points(profiles)
    assert all(holds(profiles[point.profile], point.sizes) for point in points)
    for index, profile in enumerate(profiles):
        checked = {point.sizes["a"] for point in points if point.profile == index}
        assert {profile["a"].min, profile["a"].opt, profile["a"].max} <= checked


@given(profile_lists)
def test_the_traced_shape_lies_in_one_profile_and_avoids_1(profiles):
    sizes = export_sizes(profiles)
    assert any(holds(profile, sizes) for profile in profiles)
    if any(all(span.max >= 2 for span in profile.values()) for profile in profiles):
        assert min(sizes.values()) >= 2


@given(profile_lists)
def test_the_users_profiles_keep_their_indices(profiles):
    planned = plan_profiles(profiles, specialize=True)
    assert [each.dimensions for each in planned[: len(profiles)]] == profiles


def test_a_missing_profile_prints_the_yaml_to_add(project):
    error = project.error("export", project.onnx_recipe(graphs.dense()), exits=2)
    added = yaml.safe_load(error[error.index("profiles:") :])
    project.run("export", project.onnx_recipe(graphs.dense(), **added))


@pytest.mark.parametrize(
    ("profiles", "words"),
    [
        ([{"batch": [4, 2, 8]}], "min <= opt <= max"),
        ([{"batch": [1, 2]}], "[min, opt, max]"),
        ([{"batch": {"min": 2, "opt": 4, "max": 7, "step": 2}}], "max 7 is not min 2 plus"),
        ([{"batch": 1, "bach": 2}], "did you mean `batch`"),
        ([{"batch": 1}, {}], "profile 1 gives no range for batch"),
    ],
)
def test_a_wrong_profile(project, profiles, words):
    recipe = project.onnx_recipe(graphs.dense(), profiles=profiles)
    assert words in project.error("export", recipe, exits=2)


IMAGE = {"x": {"shape": ["batch", 1, "height", 8]}}


@pytest.mark.parametrize(
    ("body", "height", "words"),
    [
        ("F.avg_pool2d(x, 5)", [2, 8, 16], "cannot take height=2 (profile 0 min)"),
        (
            "x + torch.ones(12, 1)[: x.shape[2]]",
            [2, 8, 16],
            "cannot take height=16 (profile 0 max)",
        ),
        ("x.unflatten(2, (-1, 3))", [3, 9, 30], "give `height` a `step: 3`"),
        ("x.unflatten(2, (-1, 3))", [3, 10, 30], "cannot take height=10 (profile 0 opt)"),
    ],
)
def test_a_size_that_the_model_cannot_take(project, body, height, words):
    profiles = [{"batch": [1, 2, 4], "height": height}]
    recipe = modules.recipe(project, modules.forward(f"return {body}"), IMAGE, profiles)
    error = project.error("export", recipe, exits=2)
    assert words in error
    assert modules.place(project, body) in error


def test_a_max_too_costly_to_run_is_still_refused(project):
    text = """(float[batch, length] x) => (float[batch, length] y) {
        shape = Shape <start = 1> (x)
        known = Slice(table, zero, shape)
        [positions] y = Add(x, known)
    }"""
    model = graphs.model(text, table=graphs.normal(12), zero=[0])
    profiles = [{"batch": [1, 2, 4], "length": [2, 8, 1 << 28]}]
    error = project.error("export", project.onnx_recipe(model, profiles=profiles), exits=2)
    assert f"cannot take length={1 << 28}" in error
    assert "`positions`" in error


def test_a_frozen_export_is_not_blamed_on_a_costly_max(project):
    body = "return torch.cat([x.sin()] * x.shape[0])"
    profiles = [{"batch": [1, 2, 4], "height": [2, 8, 1 << 18]}]
    recipe = modules.recipe(project, modules.forward(body), IMAGE, profiles)
    error = project.error("export", recipe, exits=3)
    assert "the dynamic dimension `batch`" in error
    assert modules.place(project, body) in error


def test_steps_and_several_profiles(project):
    profiles = [
        {"batch": 1, "height": {"min": 3, "opt": 9, "max": 30, "step": 3}},
        {"batch": [2, 4, 8], "height": 6},
    ]
    source = modules.forward("return x.unflatten(2, (-1, 3)).sum(3)")
    manifest = project.result("build", modules.recipe(project, source, IMAGE, profiles))
    checked = {
        (case["profile"], *case["sizes"].values()) for case in manifest["accuracy"][1]["cases"]
    }
    assert {(0, 1, 3), (0, 1, 30), (1, 2, 6), (1, 8, 6)} <= checked
    assert [each["dimensions"]["batch"]["max"] for each in manifest["profiles"][:2]] == [1, 8]
