"""Chooses the size grid: the few sizes of each dimension that `Engine` pads calls up to.

A call at a new shape costs TensorRT-RTX milliseconds on the host, and text has more shapes than
`Engine` can keep CUDA graphs for. The grid's shapes run on the recipe's own profiles, so unlike
buckets they add nothing to the plan.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from trtbuild.profiles.buckets import BucketSizes, thinned, varying_dimensions
from trtbuild.profiles.optimization import count_shapes, round_up
from trtbuild.recipe.schema.model import Profile, Span
from trtbuild.records.buckets import FEW_SHAPES

MOST_SHAPES = 208
"""The most shapes in all of a plan's grids. `Engine` keeps 256, so there is room for others."""


def grid_dimensions(profiles: Sequence[Profile]) -> list[str]:
    """Return the dimensions that a grid would pad."""
    return varying_dimensions([each for each in profiles if count_shapes(each) > FEW_SHAPES])


def grid_of(profile: Profile, padded: Collection[str], most: int) -> BucketSizes:
    """Return the grid sizes of each `padded` dimension, which leave at most `most` shapes.

    The result is empty if the profile has few shapes anyway, or if the dimensions that cannot be
    padded leave so little room that calls would grow by more than a half.
    """
    candidates = {n: _quarter_octaves(s) for n, s in profile.items() if n in padded}
    room = most // count_shapes({n: s for n, s in profile.items() if n not in padded})
    needed = math.prod(math.ceil(len(each) / 2) for each in candidates.values())
    if count_shapes(profile) <= FEW_SHAPES or room < min(needed, most):
        return {}
    return thinned(candidates, profile, room)


def _quarter_octaves(span: Span) -> list[int]:
    """Return sizes that grow by about a fifth, such as 64, 80, 96, 112 and 128."""
    sizes = (
        round_up((factor << shift) // 4, span)
        for shift in range(span.max.bit_length())
        for factor in (4, 5, 6, 7)
    )
    return sorted({span.opt, span.max, *filter(span.holds, sizes)} - {0})
