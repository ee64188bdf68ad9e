"""Matches the items that a TopK or NMS picked with the reference's, allowing for near ties."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtbuild.accuracy.tensors.quantities import finite
from trtbuild.accuracy.ties.selection_ops import SelectionOp
from trtbuild.data import Array, Arrays

_MOST_CANDIDATES = 512  # Each entry is compared with this many on each side, to bound the time.


@dataclass(frozen=True)
class Picked:
    """Holds the entries that TopK or NMS picked in one run, with their scores."""

    entries: Array
    scores: Array
    identities: Array
    """A value that identifies each entry, and is the same in every run."""

    def of_list(self, index: int) -> Picked:
        return Picked(self.entries[index], self.scores[index], self.identities[index])


@dataclass(frozen=True)
class RankedTable:
    """Converts the outputs of one TopK or NMS to a single array, and back.

    The array's axes are [list, rank, column]: one list per batch item, one rank per picked item,
    and columns for that item's values from all outputs, such as its box, score and label.
    """

    selection: SelectionOp
    axes: dict[str, int]
    """The axis of each output along which the entries are ranked."""
    ends: dict[str, int]
    """For each output, the first axis of its columns."""
    is_integer: Array
    """Whether each column holds integers."""
    channels_first: frozenset[str] = frozenset()
    """The outputs that rank their entries on the last axis, such as descriptors of [256, points].

    `axes` and `ends` describe these with their last two axes swapped.
    """

    @classmethod
    def of(cls, selection: SelectionOp, run: Arrays, names: list[str]) -> RankedTable:
        if selection.queries:
            return _QueryTable.of(selection, run, names)
        picks = selection.picked(run[selection.scores], run).shape
        behind = len(picks) - selection.axis % len(picks)
        while len(picks) > behind and picks[0] == 1:
            picks = picks[1:]
        while behind > 1 and picks[-1] == 1:  # Drop trailing axes that `keepdim` left.
            picks, behind = picks[:-1], behind - 1
        ends, is_integer, channels_first = {}, [], set()
        for name in names:
            shape = run[name].shape
            swapped = (*shape[:-2], *reversed(shape[-2:]))
            if _end_of(picks, shape) is None and _end_of(picks, swapped) == len(shape) - 1:
                shape = swapped
                channels_first.add(name)
            if (end := _end_of(picks, shape)) is not None:
                ends[name] = end
                is_integer += [run[name].dtype.kind in "biu"] * math.prod(shape[end:])
        axes = {name: end - behind for name, end in ends.items()}
        return cls(selection, axes, ends, np.array(is_integer), frozenset(channels_first))

    def lists(self, outputs: Arrays) -> Array:
        """Join the outputs into one array of [ranked lists, picked items, values per item]."""
        moved = (self._ranks_last(finite(outputs[name]), name) for name in self.axes)
        return np.concatenate(
            [each.reshape(math.prod(each.shape[:-2]), *each.shape[-2:]) for each in moved], 2
        )

    def ranked(self, values: Array, run: Arrays) -> Array:
        """Return the elements of `values` that the TopK or NMS picked, as [lists, picked items]."""
        picked = np.moveaxis(self.selection.picked(values, run), self.selection.axis, -1)
        return picked.reshape(math.prod(picked.shape[:-1]), picked.shape[-1]).astype(float)

    def picks(self, run: Arrays) -> Picked:
        lists = self.lists(run)
        return Picked(lists, self.ranked(run[self.selection.scores], run), identities=lists)

    def weights(self, lists: Array) -> Array:
        """Return a factor that normalizes each float column. Integer columns are not scaled."""
        sizes = np.abs(lists).max((0, 1), initial=0)
        return np.where(self.is_integer | (sizes == 0), 1, 1 / np.maximum(sizes, 1e-30))

    def to_outputs(self, lists: Array, actual: Arrays, expected: Arrays) -> Arrays:
        """Split an array from the `lists` method back into named outputs.

        Joining turned infinities into zeros. Those that `actual` and `expected` share are restored.
        """
        result, start = {}, 0
        for name in self.axes:
            shape = self._ranks_last(actual[name], name).shape
            columns = lists[..., start : (start := start + shape[-1])].reshape(shape)
            values = self._put_back(columns, name, actual[name].shape)
            is_infinite = np.isin(actual[name], expected[name][np.isinf(expected[name])])
            values = np.where(is_infinite & (values == 0), actual[name], values)
            result[name] = values.astype(expected[name].dtype)
        return result

    def _ranks_last(self, array: Array, name: str) -> Array:
        end = self.ends[name]
        array = array.swapaxes(-1, -2) if name in self.channels_first else array
        flat = array.reshape(*array.shape[:end], math.prod(array.shape[end:]))
        return np.moveaxis(flat, self.axes[name], -2)

    def _put_back(self, columns: Array, name: str, shape: tuple[int, ...]) -> Array:
        moved = np.moveaxis(columns, -2, self.axes[name])
        return (moved.swapaxes(-1, -2) if name in self.channels_first else moved).reshape(shape)


def _end_of(picks: tuple[int, ...], shape: tuple[int, ...]) -> int | None:
    """Return the axis after `picks`, if `shape` starts with it apart from axes of size 1."""
    for start, size in enumerate(shape):
        if shape[start : (end := start + len(picks))] == picks:
            return end
        if size != 1:
            break
    return None


class _QueryTable(RankedTable):
    """Joins a detection transformer's outputs, with one list of queries for each batch item."""

    @classmethod
    def of(cls, selection: SelectionOp, run: Arrays, names: list[str]) -> RankedTable:
        axes = {name: axis for name, axis in selection.queries if name in names}
        widths = [run[name][0].size // run[name].shape[axis] for name, axis in axes.items()]
        are_integers = [run[name].dtype.kind in "biu" for name in axes]
        return cls(selection, axes, {}, np.repeat(are_integers, widths))

    def picks(self, run: Arrays) -> Picked:
        """Return the queries that the TopK picked in one run.

        They are identified by index, since a query's values change with the other queries picked.
        """
        return replace(super().picks(run), identities=run[self.selection.choice])

    def _ranks_last(self, array: Array, name: str) -> Array:
        moved = np.moveaxis(array, self.axes[name], 1)
        return moved.reshape(*moved.shape[:2], -1)

    def _put_back(self, columns: Array, name: str, shape: tuple[int, ...]) -> Array:
        axis = self.axes[name]
        moved = columns.reshape(shape[0], shape[axis], *shape[1:axis], *shape[axis + 1 :])
        return np.moveaxis(moved, 1, axis)


def pair_entries(
    actual: Array,
    expected: Array,
    runs: Sequence[Picked],
    widths: Array,
    weights: Array,
    mass_ties: Array,
) -> Array | None:
    """Return the reference item that matches each item in `actual`, or None if items are missing.

    An item is one row of a TopK or NMS result. `runs` holds the picks with unchanged scores, and
    then with perturbed ones. `widths` says for each rank how close two scores must be to tie.
    `mass_ties` marks the ranks at which so many scores tie that any pick is accepted.
    """
    base, lengths = runs[0], [len(run.entries) for run in runs]
    if len(expected) != lengths[0] or not min(lengths) <= len(actual) <= max(lengths):
        return None
    pool, scores, always_picked = _candidates(expected, runs, mass_ties)
    is_fixed = min(lengths) == max(lengths)
    low, high = np.full(len(actual), -np.inf), np.full(len(actual), np.inf)
    if is_fixed:
        all_scores = np.array([run.scores for run in runs])
        low, high = all_scores.min(0) - widths, all_scores.max(0) + widths
    by_score = np.argsort(scores, kind="stable")
    starts = np.searchsorted(scores[by_score], low)
    ends = np.searchsorted(scores[by_score], high, "right")
    places = np.argsort(by_score)
    options = []
    for rank, entry in enumerate(actual):
        start, end = starts[rank], ends[rank]
        if is_fixed:
            start = max(start, places[rank] - _MOST_CANDIDATES)
            end = min(end, places[rank] + _MOST_CANDIDATES)
        near = by_score[start:end]
        distances = np.square((pool[near] - entry) * weights).sum(1)
        options.append((distances.min(initial=np.inf), rank, near[np.argsort(distances)]))
    result, taken = np.zeros_like(actual), np.zeros(len(pool), bool)
    for _, rank, near in sorted(options, key=lambda option: option[:2]):
        free = near[~taken[near]]
        if not free.size and not is_fixed:
            return None
        index = free[0] if free.size else rank
        result[rank], taken[index] = pool[index], True
    if not is_fixed:
        return result if taken[: len(always_picked)][always_picked].all() else None
    is_score = np.isclose(base.entries, base.scores[:, None]).all(0)
    return np.where(mass_ties[:, None], np.where(is_score, expected, actual), result)


def _candidates(
    expected: Array, runs: Sequence[Picked], mass_ties: Array
) -> tuple[Array, Array, Array]:
    """Return every item that the TopK or NMS picks in any run, with or without perturbed scores.

    Also return the items' scores, and a mask of the expected items that every run picks. Values are
    taken from `expected` where possible, since `runs` may come from the graph under test.
    """
    base = runs[0]
    base_keys = [entry.tobytes() for entry in base.identities]
    entries, scores, always_picked = [*expected], [*base.scores], np.ones(len(base_keys), bool)
    known = Counter(base_keys)
    for run in runs[1:]:
        seen = Counter[bytes]()
        for entry, score, identity in zip(run.entries, run.scores, run.identities, strict=True):
            seen[key := identity.tobytes()] += 1
            if seen[key] > known[key]:
                known[key] += 1
                entries.append(entry)
                scores.append(score)
        always_picked &= np.array([key in seen for key in base_keys], bool)
    # Torch and ONNX may break an exact tie for the last place differently.
    entries, scores = (
        [*entries, *base.entries[~always_picked & ~mass_ties]],
        [*scores, *base.scores[~always_picked & ~mass_ties]],
    )
    return (
        np.array(entries).reshape(len(entries), expected.shape[1]),
        np.array(scores),
        always_picked,
    )
