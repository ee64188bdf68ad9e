"""Explains why a model cannot take a shape of its profile, and how to change the profile."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from trtbuild.errors import RecipeError
from trtbuild.profiles.optimization import Sizes, corner, describe
from trtbuild.profiles.points import Point
from trtbuild.recipe.schema.model import Profile, Span

_LARGEST_STEP = 4096
Accepts = Callable[[Sizes], bool]


def shape_error(
    point: Point, profile: Profile, reason: str, working: Sequence[Sizes], accepts: Accepts
) -> RecipeError:
    """Return the error for a shape that the model rejects, naming the dimension at fault.

    That dimension is found by starting from a shape in `working`, and changing one dimension at a
    time to its size in `point`.
    """
    working = working or list(filter(accepts, [corner(profile, "min")]))
    if not working:
        return RecipeError(
            f"the model fails at {point}: {reason}",
            fix="check the shape, dtype, range and kind of each input",
            key=("inputs",),
        )
    good = min(working, key=lambda sizes: math.prod(sizes.values()))
    changed = [name for name, size in point.sizes.items() if size != good[name]]
    at_fault = [
        name for name in changed if not accepts(good | {name: point.sizes[name]})
    ] or changed
    if not at_fault:
        return RecipeError(
            f"the model runs at {point} on some input values, but fails on others: {reason}",
            key=("inputs",),
        )
    steps = [
        f"give `{name}` a `step: {step}`"
        for name in at_fault
        if point.kind in ("odd", "branch")
        and (step := _step(profile[name], point.sizes[name], name, good, accepts))
    ]
    fix = f"narrow the range of {' and '.join(at_fault)} to what the model takes"
    if steps:
        fix = f"it takes only evenly spaced sizes, so {' and '.join(steps)}"
    return RecipeError(
        f"the model cannot take {describe({each: point.sizes[each] for each in at_fault})} "
        f"({point.label}): {reason}",
        fix=fix,
        key=("profiles", point.profile, at_fault[0]),
    )


def _step(span: Span, bad: int, name: str, good: Sizes, accepts: Accepts) -> int:
    """Suggest a profile `step` (the spacing of valid sizes) that excludes the failing size `bad`.

    Returns the smallest step that still includes opt and max, and whose first few sizes the model
    accepts. Returns 0 if there is none.
    """
    common = math.gcd(span.opt - span.min, span.max - span.min)
    for step in range(2 * span.step, min(common, _LARGEST_STEP) + 1, span.step):
        trial = range(span.min, span.max + 1, step)[1:4]
        fits = common % step == 0 and (bad - span.min) % step
        if fits and all(accepts(good | {name: size}) for size in trial):
            return step
    return 0
