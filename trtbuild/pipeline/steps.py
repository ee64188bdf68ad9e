"""Runs a model with state over several calls, as a stream does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from trtbuild.accuracy.cases import Case
from trtbuild.data import Arrays, state
from trtbuild.data.samples import Samples
from trtbuild.errors import RecipeError, suggest
from trtbuild.profiles.arithmetic import solved
from trtbuild.profiles.optimization import Sizes, holds
from trtbuild.profiles.points import Point, check_points, step_point
from trtbuild.recipe.model import Profile
from trtbuild.recipe.sizes import names_in
from trtbuild.records.graph import TensorSpec

STEPS = 16


def run_steps(
    answer: Callable[[Point, Arrays], Arrays], samples: Samples, profile: Profile
) -> list[Case]:
    """From the initial state on. A state that grows ends the run where it leaves the profile."""
    inputs, cases = samples.inputs, []
    sizes = _first_sizes(inputs, profile)
    carried = state.initial(inputs, sizes)
    for number in range(1, STEPS + 1):
        point, arrays = step_point(number, sizes), samples.judging_at(sizes, number) | carried
        cases.append(Case(point, arrays, answer(point, arrays)))
        sizes = sizes | _next_sizes(inputs, cases[-1], profile)
        carried = state.fed_back(inputs, cases[-1].expected)
        if not holds(profile, sizes):
            break
    return cases


def _first_sizes(inputs: Sequence[TensorSpec], profile: Profile) -> Sizes:
    """A small shape, at which a dimension that only the state has is as short as it may be."""
    sizes = min(check_points([profile]), key=lambda p: p.kind != "odd").sizes
    given = {size for spec in inputs if not spec.fed_by for size in spec.shape}
    held = {n for s in inputs if s.fed_by for size in s.shape for n in names_in(size, profile)}
    return sizes | {name: profile[name].min for name in held - given}


def _next_sizes(inputs: Sequence[TensorSpec], case: Case, profile: Profile) -> Sizes:
    sizes: Sizes = {}
    for spec in (each for each in inputs if each.fed_by):
        key = ("state", spec.name)
        if (values := case.expected.get(spec.fed_by or "")) is None:
            raise RecipeError(
                f"the plan has no output `{spec.fed_by}` to feed `{spec.name}`",
                fix=suggest(spec.fed_by or "", case.expected),
                key=key,
            )
        fits = values.dtype == spec.dtype and values.ndim == len(spec.shape)
        if fits:
            sizes |= solved(zip(spec.shape, values.shape, strict=True), profile)
        if not fits or spec.shape_at(case.point.sizes | sizes) != values.shape:
            raise RecipeError(
                f"`{spec.fed_by}` is {values.dtype}{list(values.shape)} at {case.point}, "
                f"which cannot feed {spec}",
                fix=f"describe `{spec.name}` under `inputs`, with a name for each size that varies",
                key=key,
            )
    return sizes
