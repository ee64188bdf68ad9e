"""Times buckets on the GPU, and keeps those that are faster than the dynamic profile."""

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
    """Time the plans with and without the buckets, and return the buckets that win."""
    times = race(bucketed, plain, [each.sizes for each in buckets], scratch)
    exact = [corner(p.dimensions, "opt") for p in plain.profiles if p.specializes is not None]
    return winners(buckets, times, exact)


def winners(
    buckets: Sequence[Bucket], times: Sequence[tuple[float, float]], exact: Sequence[Sizes]
) -> list[Bucket]:
    """Return the buckets that beat the dynamic profile, each limited to the sizes where it does.

    `times` holds the milliseconds with and without buckets. At a size in `exact`, both plans use
    an exact profile, so the dynamic profile's time is estimated.

    Each new shape costs seconds of compiling, so the times between buckets are interpolated.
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
    """Limit a bucket to the calls that it speeds up. Return None if there are none.

    Without the bucket, a call is assumed to take from `lowest_ms` to `top_ms`, linear in size.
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
