"""What a GPU can tell about buckets: which of them pay, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtbuild.pipeline.timing import race
from trtbuild.records.buckets import Bucket
from trtbuild.records.latency import WORTH_KEEPING
from trtbuild.records.stages import Runnable


def faster_ones(
    buckets: Sequence[Bucket], laddered: Runnable, plain: Runnable, scratch: Path
) -> list[Bucket]:
    """The buckets that beat the plan without them, each for the sizes at which it does.

    Each new shape costs seconds of compiling, so the times between buckets are interpolated.
    """
    times = race(laddered, plain, [each.sizes for each in buckets], scratch)
    volumes = [math.prod(each.sizes.values()) for each in buckets]
    curve = np.transpose(sorted(zip(volumes, (dynamic for _, dynamic in times), strict=True)))
    lowest = np.interp([math.prod((b.sizes | b.pads_from).values()) for b in buckets], *curve)
    kept = (
        narrowed(bucket, own, min(low, dynamic), dynamic)
        for bucket, (own, dynamic), low in zip(buckets, times, lowest, strict=True)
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
