"""Times buckets (fixed shapes that calls are padded up to), and keeps those that save time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtbuild.pipeline.optimize.timing import race
from trtbuild.profiles.optimization import Sizes, corner
from trtbuild.records.buckets import Bucket
from trtbuild.records.latency import MIN_SPEEDUP
from trtbuild.records.stages import Runnable


def faster_ones(
    buckets: Sequence[Bucket], bucketed: Runnable, plain: Runnable, scratch: Path
) -> list[Bucket]:
    """Time the plans with and without the fixed-shape buckets, and return the faster buckets."""
    times = race(bucketed, plain, [each.sizes for each in buckets], scratch)
    exact = [corner(p.dimensions, "opt") for p in plain.profiles if p.specializes is not None]
    return winners(buckets, times, exact)


def winners(
    buckets: Sequence[Bucket], times: Sequence[tuple[float, float]], exact: Sequence[Sizes]
) -> list[Bucket]:
    """Return the buckets that beat the dynamic profile, each limited to the sizes it speeds up.

    `times` holds, for each bucket's shape, the milliseconds of the plan with buckets and of the
    plan without. At the shapes in `exact`, even the second plan uses a fixed-shape profile. The
    dynamic profile's time at those shapes, and between buckets, is interpolated, since timing a new
    shape costs seconds of compiling.
    """
    measured = sorted(
        (math.prod(bucket.sizes.values()), without)
        for bucket, (_, without) in zip(buckets, times, strict=True)
        if bucket.sizes not in exact
    )
    if not measured:
        return list(buckets)

    volumes, milliseconds = np.transpose(measured)

    def dynamic(sizes: Sizes) -> float:
        return float(np.interp(math.prod(sizes.values()), volumes, milliseconds))

    kept = []
    for bucket, (own, without) in zip(buckets, times, strict=True):
        top = dynamic(bucket.sizes) if bucket.sizes in exact else without
        kept.append(narrowed(bucket, own, min(dynamic(bucket.sizes | bucket.pads_from), top), top))
    return [each for each in kept if each]


def narrowed(bucket: Bucket, own_ms: float, lowest_ms: float, top_ms: float) -> Bucket | None:
    """Limit a bucket to the input sizes at which padding up to it saves time, or return None.

    A padded call takes `own_ms`. The time of an unpadded call is assumed to grow linearly, from
    `lowest_ms` at the bucket's smallest input to `top_ms` at its full size.
    """
    to_beat = own_ms * MIN_SPEEDUP
    if max(lowest_ms, top_ms) < to_beat:
        return None
    share = 0 if lowest_ms >= to_beat else (to_beat - lowest_ms) / (top_ms - lowest_ms)
    pads_from = {
        name: low + math.ceil(share * (bucket.sizes[name] - low))
        for name, low in bucket.pads_from.items()
    }
    return bucket.model_copy(update={"pads_from": pads_from})
