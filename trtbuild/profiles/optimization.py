"""Validates and builds optimization profiles. TensorRT silently accepts most mistakes in them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trtbuild.errors import Key, RecipeError, TrtbuildError, listed, suggest
from trtbuild.profiles.arithmetic import check_formula
from trtbuild.profiles.steps import require_readable
from trtbuild.recipe.dim_expressions import names_in, size_at
from trtbuild.recipe.schema.model import Profile, Span
from trtbuild.recipe.schema.pixels import FRAME
from trtbuild.records.buckets import Bucket
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import PlanProfile

Sizes = dict[str, int]
"""Maps each named dimension to one size."""
MOST_PROFILES = 64
LARGEST_INPUTS = {"opt": 8 << 30, "max": 128 << 30}
"""The most bytes that all inputs may take. The opt shape must run on a CPU, the max on a GPU."""


def check_profile_limits(profiles: Sequence[Profile]) -> None:
    """Raise an error if there are too many profiles, since each adds to the build time."""
    if len(profiles) > MOST_PROFILES:
        raise RecipeError(
            f"the recipe has {len(profiles)} profiles, but the limit is {MOST_PROFILES}",
            fix="merge them into fewer profiles with wider ranges, and list any fixed shapes "
            "under `builder.buckets`",
            key=("profiles",),
        )


def check_profiles(inputs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> None:
    """Raise an error unless every profile gives a valid range to each named input dimension.

    A range for a dimension that no input has is an error too.
    """
    texts = dict.fromkeys(text for spec in inputs for text in spec.dimensions)
    ranged = {name for profile in profiles for name in profile}
    names = list(dict.fromkeys(name for text in texts for name in names_in(text, ranged)))
    if names and not profiles:
        dynamic = listed(spec for spec in inputs if spec.dimensions)
        raise RecipeError(
            f"a dynamic input needs a profile: {dynamic}",
            fix="add this to the recipe, with your own [min, opt, max]:\n"
            "profiles:\n  - " + "\n    ".join(map(_example, names)),
            key=("inputs",),
        )
    for index, profile in enumerate(profiles):
        if unknown := [name for name in profile if name not in names]:
            raise _no_such_dimension(unknown[0], names, ("profiles", index, unknown[0]))
        if missing := [name for name in names if name not in profile]:
            raise RecipeError(
                f"profile {index} gives no range for {listed(missing)}",
                fix="add, with your own [min, opt, max]:\n" + "\n".join(map(_example, missing)),
                key=("profiles", index),
            )
        for formula in (text for text in texts if text not in profile):
            check_formula(formula, profile, ("profiles", index))
    for spec in inputs:
        if unknown := [name for name in names_in(spec.of, ranged) if name not in names]:
            raise _no_such_dimension(unknown[0], names, ("inputs", spec.name, "of"))
    require_readable(inputs, profiles)
    for which, limit in LARGEST_INPUTS.items():
        require_room(inputs, profiles, which, limit, "the limit is", RecipeError)


def require_room(
    inputs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    which: str,
    limit: int,
    whose: str,
    error: type[TrtbuildError],
) -> None:
    """Raise `error` if the inputs alone take more than `limit` bytes in any profile.

    `which` picks the shape, "opt" or "max". `whose` is the words that introduce the limit in the
    message, such as "the limit is".
    """
    for index, profile in enumerate(profiles or [{}]):
        sizes = corner(profile, which)
        needed = sum(math.prod(spec.shape_at(sizes)) * item_size(spec.dtype) for spec in inputs)
        if needed > limit:
            raise error(
                f"at {describe(sizes)}, the inputs alone take {needed / 2**30:,.1f} GiB, "
                f"and {whose} {limit / 2**30:.0f} GiB",
                fix=f"lower the {which} of profile {index}" if sizes else "check `inputs`",
                key=("profiles", index) if sizes else ("inputs",),
            )


def with_constants_fixed(
    inputs: Sequence[TensorSpec], profiles: Sequence[Profile]
) -> list[TensorSpec]:
    """Return the inputs with each named dimension that has only one size replaced by that size."""
    bounds = overall_bounds(profiles)
    sizes = {name: low for name, (low, high) in bounds.items() if low == high}
    texts = (text for spec in inputs for text in spec.dimensions)
    fixed: dict[object, int] = {
        text: size_at(text, sizes) for text in texts if sizes.keys() >= set(names_in(text, bounds))
    }
    return [
        spec.model_copy(update={"shape": tuple(fixed.get(size, size) for size in spec.shape)})
        for spec in inputs
    ]


def overall_bounds(profiles: Sequence[Profile]) -> dict[str, tuple[int, int]]:
    """Return each dimension's smallest and largest size across all profiles."""
    return {
        name: (min(p[name].min for p in profiles), max(p[name].max for p in profiles))
        for name in (profiles[0] if profiles else ())
    }


def corner(profile: Profile, which: str) -> Sizes:
    """Return the `min`, `opt` or `max` sizes of a profile."""
    return {name: getattr(span, which) for name, span in profile.items()}


def holds(profile: Profile, sizes: Mapping[str, int]) -> bool:
    """Return whether every dimension size in `sizes` is valid in this optimization profile."""
    return all(span.holds(sizes[name]) for name, span in profile.items() if name in sizes)


def count_shapes(profile: Profile) -> int:
    return math.prod(len(span.sizes) for span in profile.values())


def round_up(size: int, span: Span) -> int:
    """Round `size` up to the next size of the form `span.min + n * span.step`.

    The result may exceed `span.max`.
    """
    return max(size + (span.min - size) % span.step, span.min)


def plan_profiles(
    profiles: Sequence[Profile],
    buckets: Sequence[Bucket] = (),
    *,
    specialize: bool,
    repeat: bool = False,
) -> list[PlanProfile]:
    """Return all optimization profiles to build the plan with, in order.

    The recipe's profiles come first. With `specialize`, a fixed-shape profile follows for each opt
    shape. Then comes one for each bucket (a fixed shape that inputs are padded to). With `repeat`,
    the recipe's dynamic profiles are added again at the end, so that Triton prefers the fixed ones.
    """
    planned = [PlanProfile(dimensions=profile) for profile in profiles]

    def add_fixed_profile(sizes: Sizes, **role: Any) -> int:
        """Add a fixed-shape profile for these sizes unless one exists, and return its index."""
        exact = {name: Span.model_validate(size) for name, size in sizes.items()}
        if not any(_same_bounds(exact, other.dimensions) for other in planned):
            planned.append(PlanProfile(dimensions=exact, **role))
        return next(i for i, other in enumerate(planned) if _same_bounds(exact, other.dimensions))

    if specialize:
        for index, profile in enumerate(profiles):
            add_fixed_profile(corner(profile, "opt"), specializes=index)
    for each in buckets:
        index = add_fixed_profile(each.sizes, bucket="auto" if each.is_auto else "listed")
        planned[index] = planned[index].model_copy(update={"pads_from": each.pads_from})
    if repeat and len(planned) > len(profiles):
        ranges = [index for index in range(len(profiles)) if not planned[index].is_exact]
        planned += [PlanProfile(dimensions=profiles[index], repeats=index) for index in ranges]
    return planned


def describe(sizes: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "its fixed shape"


def item_size(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)  # This avoids importing numpy, which is slow.
    return math.ceil(int(bits[0]) / 8) if bits else 1


def _no_such_dimension(name: str, names: Sequence[str], key: Key) -> RecipeError:
    return RecipeError(
        f"no input has a dimension named `{name}`", fix=suggest(name, names), key=key
    )


def _same_bounds(one: Profile, other: Profile) -> bool:
    return all(corner(one, which) == corner(other, which) for which in ("min", "max"))


def _example(name: str) -> str:
    frames = dict(zip(FRAME, ([240, 720, 1080], [320, 1280, 1920]), strict=True))
    sizes = [1, 8, 32] if "batch" in name.lower() else frames.get(name, [32, 128, 512])
    return f"{name if name.isidentifier() else json.dumps(name)}: {sizes}"
