"""What a GPU can tell about buckets: which of them pay, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtbuild.pipeline.optimize.timing import race
from trtbuild.profiles.optimization import Sizes, corner
from trtbuild.records.buckets import Bucket
from trtbuild.records.latency import WORTH_KEEPING
from trtbuild.records.stages import Runnable


def faster_ones(
    buckets: Sequence[Bucket], laddered: Runnable, plain: Runnable, scratch: Path
) -> list[Bucket]:
    """The buckets that beat the plan without them, each for the sizes at which it does."""
    times = race(laddered, plain, [each.sizes for each in buckets], scratch)
    exact = [corner(p.dimensions, "opt") for p in plain.profiles if p.specializes is not None]
    return winners(buckets, times, exact)


def winners(
    buckets: Sequence[Bucket], times: Sequence[tuple[float, float]], exact: Sequence[Sizes]
) -> list[Bucket]:
    """`times` are with and without the buckets. At an `exact` size, neither is a dynamic profile's.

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
    """The bucket, padding only calls that would otherwise be slower. None if there are none.

    Without it, a call takes from `lowest_ms` to `top_ms`, taken to rise evenly with its sizes.
    """
    to_beat = own_ms * WORTH_KEEPING
    if max(lowest_ms, top_ms) < to_beat:
        return None
    share = 0 if lowest_ms >= to_beat else (to_beat - lowest_ms) / (top_ms - lowest_ms)
    pads_from = {
        name: low + math.ceil(share * (bucket.sizes[name] - low))
        for name, low in bucket.pads_from.items()
    }
    return bucket.model_copy(update={"pads_from": pads_from})
