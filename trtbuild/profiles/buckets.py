"""Validates and lists the buckets of `builder.buckets`: fixed shapes that inputs are padded to."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from trtbuild.errors import RecipeError, suggest
from trtbuild.profiles.optimization import Sizes, corner, describe, holds, round_up
from trtbuild.recipe.schema.builder import Buckets
from trtbuild.recipe.schema.model import Profile, Span
from trtbuild.records.buckets import Bucket
from trtbuild.records.manifest import PlanProfile

MOST_LISTED, MOST_IN_ALL_PROFILES, MOST_CHOSEN = 64, 256, 16
BucketSizes = Mapping[str, Sequence[int]]
"""Maps each dimension to its bucket sizes, in ascending order."""


def check_buckets(buckets: Buckets, profiles: Sequence[Profile]) -> None:
    """Raise an error if `builder.buckets` lists too many shapes, or one that no profile allows."""
    if isinstance(buckets, str):
        return
    key, names = ("builder", "buckets"), profiles[0] if profiles else {}
    if name := next((name for name in buckets if name not in names), None):
        fix = suggest(name, names)
        raise RecipeError(f"no profile has a dimension `{name}`", fix=fix, key=(*key, name))
    if (count := math.prod(map(len, buckets.values()))) > MOST_LISTED:
        raise RecipeError(
            f"the sizes in `builder.buckets` combine into {count} buckets, but the limit is "
            f"{MOST_LISTED}",
            fix="list fewer, or write `buckets: auto`",
            key=key,
        )
    for sizes in _combinations(buckets):
        if not any(holds(profile, sizes) for profile in profiles):
            raise RecipeError(
                f"no profile holds the bucket {describe(sizes)}",
                fix="remove that size from `builder.buckets`, or widen the ranges in `profiles`",
                key=key,
            )
    total = sum(holds(profile, sizes) for sizes in _combinations(buckets) for profile in profiles)
    if total > MOST_IN_ALL_PROFILES:
        raise RecipeError(
            f"the profiles hold {total} buckets in all, but the limit is {MOST_IN_ALL_PROFILES}; "
            "a bucket is counted once for every profile that allows its shape",
            fix="list fewer sizes under `builder.buckets`, or fewer `profiles`",
            key=key,
        )


def list_buckets(
    buckets: Buckets, profiles: Sequence[Profile], padded: Collection[str]
) -> list[Bucket]:
    """Expand `builder.buckets` into the list of fixed shapes that inputs are padded up to.

    `padded` names the dimensions that can be padded. A dimension with no bucket sizes is fixed at
    its profile's opt size.
    """
    if buckets == "off" or not profiles:
        return []
    found: list[Bucket] = []
    is_auto, most = buckets == "auto", max(MOST_CHOSEN // len(profiles), 1)
    for profile in profiles:
        bucket_sizes = _auto_sizes(profile, padded, most) if isinstance(buckets, str) else buckets
        for sizes in [each for each in _combinations(bucket_sizes) if holds(profile, each)]:
            lowest = {
                name: _smallest_padded_size(size, bucket_sizes[name], profile[name])
                for name, size in sizes.items()
                if name in padded
            }
            all_sizes = corner(profile, "opt") | sizes
            if not any(each.sizes == all_sizes for each in found):
                found.append(Bucket(sizes=all_sizes, pads_from=lowest, is_auto=is_auto))
    return found


def smallest_call(bucket: PlanProfile, profiles: Sequence[PlanProfile]) -> tuple[int, Sizes]:
    """Return (profile index, sizes) for the smallest input that is padded up to this bucket.

    The index is that of a profile in `profiles` whose ranges contain the bucket's shape.
    """
    sizes = corner(bucket.dimensions, "max")
    candidates = []
    for index, each in enumerate(profiles):
        if holds(spans := each.dimensions, sizes):
            lowest = {n: round_up(size, spans[n]) for n, size in (bucket.pads_from or {}).items()}
            candidates.append((index, sizes | lowest))
    return min(candidates, key=lambda candidate: math.prod(candidate[1].values()))


def dimensions_of(buckets: Buckets, profiles: Sequence[Profile]) -> list[str]:
    """Return the dimensions along which the buckets would pad an input."""
    varying = varying_dimensions(profiles)
    return [name for name in varying if buckets == "auto" or (buckets != "off" and name in buckets)]


def varying_dimensions(profiles: Sequence[Profile]) -> list[str]:
    return list(dict.fromkeys(n for each in profiles for n, s in each.items() if s.min < s.max))


def _combinations(bucket_sizes: BucketSizes) -> Iterator[Sizes]:
    combinations = itertools.product(*bucket_sizes.values()) if bucket_sizes else ()
    return (dict(zip(bucket_sizes, sizes, strict=True)) for sizes in combinations)


def _smallest_padded_size(size: int, bucket_sizes: Sequence[int], span: Span) -> int:
    return round_up(max([span.min, *(each + 1 for each in bucket_sizes if each < size)]), span)


def _auto_sizes(profile: Profile, padded: Collection[str], most: int) -> BucketSizes:
    """Choose the bucket sizes of each dimension for `buckets: auto`.

    They start as 1, 2, 3, 4, 6, 8, 12 and so on, and are thinned out to at most `most`
    combinations. A dimension that is not in `padded` stays at opt, since inputs would rarely match
    another size.
    """
    bucket_sizes = {
        n: _half_octaves(s) for n, s in profile.items() if n in padded and s.min < s.max
    }
    return thinned(bucket_sizes, profile, most)


def thinned(bucket_sizes: dict[str, list[int]], profile: Profile, most: int) -> BucketSizes:
    """Remove the sizes that save the least padding, until at most `most` combinations are left."""
    while math.prod(map(len, bucket_sizes.values())) > most:
        name = max(bucket_sizes, key=lambda each: len(bucket_sizes[each]))
        bucket_sizes[name].remove(
            min(bucket_sizes[name], key=partial(_removal_cost, bucket_sizes[name], profile[name]))
        )
    return bucket_sizes


def _half_octaves(span: Span) -> list[int]:
    rounded = (factor << shift for shift in range(span.max.bit_length()) for factor in (1, 3))
    return sorted({span.opt, span.max, *filter(span.holds, rounded)} - {0})


def _removal_cost(bucket_sizes: Sequence[int], span: Span, size: int) -> tuple[bool, float]:
    """Return a sort key for how much more padding inputs would need without the bucket `size`.

    The sizes 1 and opt sort last, so that they are removed last.
    """
    below = max([span.min - 1, *(each for each in bucket_sizes if each < size)])
    above = min((each for each in bucket_sizes if each > size), default=2 * size)
    return size in (1, span.opt), (above - below) / math.sqrt(above)
