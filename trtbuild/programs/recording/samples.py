"""Keeps a bounded number of calls as samples on disk: the extreme ones, and evenly spaced ones."""

from __future__ import annotations

import hashlib
import uuid
import weakref
import zipfile
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from trtbuild.data import Arrays

T = TypeVar("T")
MOST_SPREAD = 16
MOST_SPREAD_BYTES = 256 << 20


class SampleFile:
    """Holds arrays in a temporary .npz file, which is deleted with this object."""

    def __init__(self, folder: Path, arrays: Arrays) -> None:
        self.path = folder / f"{uuid.uuid4().hex}.npz"
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        with zipfile.ZipFile(self.path, "w") as archive:  # np.savez takes no array named `file`.
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def read(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def name_for(arrays: Arrays) -> str:
    """Return a file name that depends on the arrays alone, so that equal samples are kept once."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}".encode() + array.tobytes())
    return f"{digest.hexdigest()[:12]}.npz"


class Reservoir(Generic[T]):
    """Chooses samples from a stream of unknown length, and makes only those that it keeps.

    It keeps each sample that has the smallest or largest size on some axis, or the largest value in
    some input. It also keeps every n-th sample, and doubles n whenever there are too many.
    """

    def __init__(self) -> None:
        self._extremes: dict[Hashable, tuple[float, T]] = {}
        self._spread: list[tuple[T, int]] = []
        self._offered, self._every = 0, 1

    def offer(self, scores: Mapping[Any, float], size: int, make: Callable[[], T]) -> None:
        """Consider a sample of `size` bytes. It is kept while one of its scores is the highest."""
        best = self._extremes
        new_best = {key: s for key, s in scores.items() if key not in best or s > best[key][0]}
        is_due, self._offered = self._offered % self._every == 0, self._offered + 1
        if not new_best and not is_due:
            return
        sample = make()
        best |= {key: (score, sample) for key, score in new_best.items()}
        if is_due:
            self._spread.append((sample, size))
        while len(self._spread) > 1 and self._is_full():
            self._spread, self._every = self._spread[::2], 2 * self._every

    def kept(self) -> list[T]:
        samples = (*(each for each, _ in self._spread), *(e for _, e in self._extremes.values()))
        return list({id(each): each for each in samples}.values())

    def _is_full(self) -> bool:
        total = sum(size for _, size in self._spread)
        return len(self._spread) > MOST_SPREAD or total > MOST_SPREAD_BYTES


def scores_of(
    shapes: Mapping[str, tuple[int, ...]], magnitudes: Mapping[str, float]
) -> Iterator[tuple[Hashable, float]]:
    """Yield the scores by which a `Reservoir` finds the extreme sizes and values of some inputs."""
    yield "first", 0
    yield from magnitudes.items()
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            yield (name, axis, "largest"), size
            yield (name, axis, "smallest"), -size
