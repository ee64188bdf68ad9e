"""What a GPU can tell about buckets: which of them pay, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from trtbuild.pipeline.timing import time_plan
from trtbuild.records.buckets import Bucket
from trtbuild.records.latency import WORTH_KEEPING
from trtbuild.records.stages import Runnable

_SECONDS = 0.1


def faster_ones(
    buckets: Sequence[Bucket], laddered: Runnable, plain: Runnable, scratch: Path
) -> list[Bucket]:
    """The buckets that beat the plan without them, each for the sizes at which it does."""
    tops = [each.sizes for each in buckets]
    bottoms = [each.sizes | each.pads_from for each in buckets]
    shapes = [dict(each) for each in dict.fromkeys(tuple(s.items()) for s in (*tops, *bottoms))]
    exact = time_plan(laddered, tops, scratch, seconds=_SECONDS)
    dynamic = [each.median_ms for each in time_plan(plain, shapes, scratch, seconds=_SECONDS)]
    kept = (
        narrowed(bucket, own.median_ms, dynamic[shapes.index(low)], dynamic[shapes.index(top)])
        for bucket, own, low, top in zip(buckets, exact, bottoms, tops, strict=True)
    )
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
