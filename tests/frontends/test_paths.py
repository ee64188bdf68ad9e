"""A Python decision on a size or on data is proved harmless, converted, or refused at its line."""

import itertools

import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from support import built, modules
from trtbuild.frontends.torch.guards.conditions import TooManyShapes, find_shape, symbol
from trtbuild.recipe.schema.model import Span

INPUTS = {"x": {"shape": ["batch", "n"]}}
PROFILES = [{"batch": [1, 2, 16], "n": [1, 8, 64]}]
ONLY_TORCHSCRIPT = "assert x.isfinite().all()\n"


def recipe(project, body):
    return modules.recipe(project, modules.forward(body), INPUTS, PROFILES)


def assert_refused_at(project, body, code):
    error = project.error("export", recipe(project, body), exits=3)
    assert modules.place(project, code) in error
    return error


def assert_flips_only_at(project, body, batch, n):
    """The model doubles its input, except at shapes such as this one, where it negates it."""
    manifest = project.result("export", recipe(project, body))
    assert n in {case["sizes"]["n"] for case in manifest["accuracy"][1]["cases"]}
    for shape, factor in {(batch, n): -1, (2, 8): 2, (16, 64): 2}.items():
        (output,) = built.emulation()({"x": np.ones(shape, np.float32)}).values()
        assert (output == factor).all()


@pytest.mark.parametrize(
    ("start", "condition", "batch", "n"),
    [
        ("", "x.shape[1] > 16 and x.shape[0] > 4 and x.shape[1] % 11 == 7", 5, 18),
        ("", "int(x.shape[1]) == 40", 1, 40),
        (ONLY_TORCHSCRIPT, "x.shape[1] * 3 == 111", 1, 37),
        (ONLY_TORCHSCRIPT, "16 < torch.ones(x.shape[1]).sum() < 48", 1, 17),
    ],
)
def test_a_branch_between_the_checked_sizes(project, start, condition, batch, n):
    assert_flips_only_at(project, f"{start}return -x if {condition} else 2 * x", batch, n)


def test_a_branch_behind_a_harmless_one(project):
    body = """
        if x.shape[1] <= 16:
            return 2 * x
        return -x if x.shape[1] == 40 else x + x
    """
    assert_flips_only_at(project, body, 1, 40)


def test_harmless_paths_are_each_checked(project):
    body = """
        if x.shape[1] <= 16:
            return 2 * x
        return x / 0.5 if x.shape[1] == 40 else x + x
    """
    manifest = project.result("export", recipe(project, body))
    assert {17, 40} <= {case["sizes"]["n"] for case in manifest["accuracy"][1]["cases"]}
    assert not [each for each in manifest["warnings"] if "proved" in each]


def test_a_gap_in_the_proof_is_a_warning(project):
    body = "return x + x if torch.ones(x.shape[1]).sum() > 16 else 2 * x"
    warnings = project.result("export", recipe(project, body))["warnings"]
    (gap,) = (each for each in warnings if "proved" in each)
    assert modules.place(project, "torch.ones").rstrip(":") in gap


def test_branches_on_data_that_no_input_takes(project):
    tests = [
        "torch.allclose(x, x + 1, rtol=0)",
        "torch.zeros(()).equal(x.abs().sum() + 1)",
        "7.0 in x.sin()",
        "torch.rand(()) > 2",
    ]
    body = "".join(f"x = -x if {test} else 2 * x\n" for test in tests) + "return x"
    error = project.error("export", recipe(project, body), exits=3)
    assert [test for test in tests if modules.place(project, test) not in error] == []


@pytest.mark.parametrize(
    "call",
    ["F.conv1d(x[None], x[:, None, :1], groups=x.shape[0])", "F.max_pool1d(x.T, x.shape[0])"],
)
def test_a_call_that_needs_a_fixed_size(project, call):
    assert "the dynamic dimension `batch`" in assert_refused_at(project, f"return {call}", call)


A, B = symbol("a"), symbol("b")
SPANS = st.builds(
    lambda low, count, step: Span(min=low, opt=low, max=low + count * step, step=step),
    st.integers(0, 9),
    st.integers(0, 9),
    st.integers(1, 4),
)
TERMS = st.sampled_from([A, A * B, A + 2 * B, sympy.Mod(A, 5), sympy.Max(A, B), sympy.sign(A - B)])
RELATIONS = st.builds(
    sympy.Rel, TERMS, st.integers(0, 30), st.sampled_from(["==", "!=", "<", ">="])
)


@given(SPANS, SPANS, RELATIONS, RELATIONS, st.booleans())
def test_a_witness_is_found_if_there_is_one(a, b, one, other, largest):
    shapes = itertools.product(*(range(span.min, span.max + 1, span.step) for span in (a, b)))
    holding = [{"a": i, "b": j} for i, j in shapes if (one & other).subs({A: i, B: j})]
    found = find_shape(one & other, {"a": a, "b": b}, largest=largest)
    assert found in holding if holding else found is None


def test_intervals_decide_a_huge_profile_or_nothing_does():
    profile = dict.fromkeys("ab", Span(min=1, opt=1, max=1 << 20))
    assert find_shape(A * B < 1, profile) is None
    with pytest.raises(TooManyShapes):
        find_shape(sympy.Eq(A * A, 2 * B * B), profile)
