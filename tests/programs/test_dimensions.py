"""Dimensions and profiles are guessed from the shapes that were seen."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtbuild import RecipeError
from trtbuild.profiles.optimization import check_profiles
from trtbuild.programs.recording.dimensions import guesses
from trtbuild.programs.shapes import profile_entry, sizes_of
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import TensorSpec


def guessed(*calls, dtype="float32"):
    found = guesses(dict.fromkeys("abc"[: len(calls[0])], dtype), Counter(calls))
    return [(g.shapes, {n: profile_entry(s) for n, s in g.profile.items()}) for g in found]


def test_axes_that_always_agree_are_one_dimension_and_the_commonest_shape_is_opt():
    calls = [((2, n), (2, n)) for n in (5, 9, 9, 14)]
    shapes, profile = guessed(*calls, dtype="int64")[0]
    assert shapes == {"a": ["batch", "length"], "b": ["batch", "length"]}
    assert profile == {"batch": 2, "length": [5, 9, 14]}


def test_square_images_stay_free_unless_the_model_needs_them_square():
    loose, tied, stepped = guessed(((1, 3, 64, 64),), ((1, 3, 96, 96),))
    assert loose[0] == {"a": ["batch", 3, "height", "width"]}
    assert tied[0] == {"a": ["batch", 3, "height", "height"]}
    assert stepped[1]["height"] == {"min": 64, "opt": 64, "max": 96, "step": 32}


@pytest.mark.parametrize(("other", "formula"), [("8 * n", "8 * length"), ("n + 1", "length + 1")])
def test_a_fixed_ratio_or_offset_is_a_formula_once_three_sizes_show_it(other, formula):
    calls = [((1, eval(other), 2), (1, n, 2)) for n in (3, 5, 6)]
    assert guessed(*calls)[0][0]["a"][1] == formula
    assert guessed(*calls[:2])[0][0]["a"][1] == "length_2"


@st.composite
def recordings(draw):
    """Calls whose axes are constants, or multiples of a few hidden sizes plus an offset."""
    axis = st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 2))
    inputs = draw(st.lists(st.lists(axis, max_size=5), min_size=1, max_size=3))
    hidden = draw(st.lists(st.tuples(*[st.integers(1, 9)] * 3), min_size=1, max_size=6))
    return [
        tuple(tuple(max(f * sizes[i] + o, 1) for i, f, o in axes) for axes in inputs)
        for sizes in hidden
    ]


@given(recordings())
def test_every_guess_is_a_valid_recipe_that_covers_every_call(calls):
    names = "abc"[: len(calls[0])]
    for guess in guesses(dict.fromkeys(names, "int8"), Counter(calls)):
        profiles = [guess.profile] if guess.profile else []
        specs = [TensorSpec(name=n, dtype="int8", shape=guess.shapes[n]) for n in names]
        check_profiles(specs, profiles)
        for call in calls:
            sizes = sizes_of(guess.shapes, profiles, dict(zip(names, call, strict=True)))
            assert tuple(spec.shape_at(sizes) for spec in specs) == call


@pytest.mark.parametrize(
    ("shape", "line"),
    [
        ((2, 50, 4), "`- {batch: 2, length: [20, 30, 50]}`"),
        ((5, 30, 4), "`- {batch: 5, length: [20, 30, 40]}`"),
        ((2, 30, 6), "`shape: [batch, length, x_2]`, and add `x_2: [4, 4, 6]`"),
        ((2, 30), "needs another recipe"),
    ],
)
def test_a_call_that_is_not_covered_gets_the_line_to_add(shape, line):
    profile = {"batch": Span.model_validate(2), "length": Span.model_validate([20, 30, 40])}
    with pytest.raises(RecipeError) as caught:
        sizes_of({"x": ["batch", "length", 4]}, [profile], {"x": shape})
    assert line in caught.value.fix


def test_a_wrong_shape_is_named_even_if_a_formula_cannot_be_solved():
    profile = {"past": Span.model_validate([0, 2, 4]), "new": Span.model_validate([1, 2, 4])}
    with pytest.raises(RecipeError, match=r"`x` has the shape \[5, 6\]") as caught:
        sizes_of({"x": ["past + new", 4]}, [profile], {"x": (5, 6)})
    assert "add `x_1: [4, 4, 6]`" in caught.value.fix
