"""Validates `calibration.profile`, the input sizes at which quantization is calibrated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.profiles.optimization import describe, holds
from trtbuild.recipe.schema.model import Profile

_KEY = ("calibration", "profile")


def check_calibration_profile(sizes: Mapping[str, int], profiles: Sequence[Profile]) -> None:
    """Raise an error unless the calibration sizes lie within an optimization profile."""
    profiles = profiles or [{}]
    if unknown := [name for name in sizes if name not in profiles[0]]:
        name = unknown[0]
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
