"""Chooses a subset of the samples for the accuracy checks when there are too many.

It keeps the samples with extreme statistics, and others spaced evenly through the data set.
"""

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
    """Choose at most `most` samples: those with extreme statistics, and evenly spaced others.

    The samples are read once, and memory use is bounded.
    """
    extremes: dict[tuple[str, str, int], tuple[float, int, Sample]] = {}
    spread: list[tuple[float, int, Sample]] = []
    count = held = 0
    for index, sample in enumerate(samples):
        count += 1
        for name, statistic, value in _statistics(sample):
            for sign in (1, -1):
                key = name, statistic, sign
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


def _statistics(sample: Sample) -> Iterator[tuple[str, str, float]]:
    """Yield (input name, statistic, value) for each input's max, min, mean, deviation and size."""
    for name, array in sample.arrays.items():
        if not array.size or not any(array.strides or [1]):
            continue
        values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        yield name, "max", float(values.max())
        yield name, "min", float(values.min())
        yield name, "mean", float(values.mean(dtype=float))
        yield name, "deviation", float(values.std(dtype=float))
        yield name, "size", values.size
