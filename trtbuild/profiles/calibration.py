"""The calibration profile: the shapes at which ranges are measured. No plan is built for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.profiles.optimization import describe, holds
from trtbuild.recipe.schema.model import Profile

_KEY = ("calibration", "profile")


def check_calibration_profile(sizes: Mapping[str, int], profiles: Sequence[Profile]) -> None:
    """Ranges measured at a shape that the plan never sees would say little about it."""
    profiles = profiles or [{}]
    for name in sizes.keys() - profiles[0].keys():
        raise RecipeError(
            f"no profile has a dimension named `{name}`",
            fix=suggest(name, profiles[0]),
            key=(*_KEY, name),
        )
    if not any(holds(profile, sizes) for profile in profiles):
        outside = (n for n, size in sizes.items() if not holds(profiles[0], {n: size}))
        raise RecipeError(
            f"the calibration profile ({describe(sizes)}) lies in no optimization profile",
            fix=f"choose sizes within {listed(f'({describe(each)})' for each in profiles)}",
            key=(*_KEY, next(outside)),
        )
