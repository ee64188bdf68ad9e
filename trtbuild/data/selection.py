"""Chooses which samples to check when there are too many: the extremes, and an even spread."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from trtbuild.data.fitting import Sample
from trtbuild.data.samples import MOST_BYTES_HELD

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Selection(NamedTuple):
    chosen: dict[int, Sample]
    """The samples by their original index, ordered so that any prefix is representative."""
    read: int
    """How many samples were read."""


def select(samples: Iterable[Sample], most: int) -> Selection:
    """Read every sample once, and keep at most `most` of them in bounded memory."""
    extremes: dict[tuple[str, str, int], tuple[float, int, Sample]] = {}
    spread: list[tuple[float, int, Sample]] = []
    count = held = 0
    for index, sample in enumerate(samples):
        count += 1
        for name, measure, value in _measures(sample):
            for sign in (1, -1):
                key = name, measure, sign
                if key not in extremes or sign * value > extremes[key][0]:
                    extremes[key] = sign * value, index, sample
        # Ranking indices by the fractional part of index * golden ratio spaces them evenly.
        heapq.heappush(spread, (-(index * _GOLDEN_RATIO % 1), index, sample))
        held += sample.bytes
        while len(spread) > most or (held > MOST_BYTES_HELD and len(spread) > 1):
            held -= heapq.heappop(spread)[2].bytes
    distinct = {index: sample for _, index, sample in extremes.values()}
    ordered = dict(list(distinct.items())[: max(most // 2, 1)])
    ordered |= {index: sample for _, index, sample in sorted(spread, reverse=True)}
    return Selection(dict(list(ordered.items())[:most]), count)


def _measures(sample: Sample) -> Iterator[tuple[str, str, float]]:
    """Yield (input name, statistic, value) for each statistic by which a sample can be extreme."""
    for name, array in sample.arrays.items():
        if not array.size or not any(array.strides or [1]):
            continue
        values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        yield name, "max", float(values.max())
        yield name, "min", float(values.min())
        yield name, "mean", float(values.mean(dtype=float))
        yield name, "deviation", float(values.std(dtype=float))
        yield name, "size", values.size
