"""Allows for near ties in routers, such as the TopK that picks experts in a mixture of experts.

A router is a TopK or ArgMax deep inside the graph, so its choice cannot be read from the outputs.
Instead, the reference graph is rerun with near ties broken the other way, and each change that
brings it closer to the outputs under test is kept. Only nearly tied choices are tried.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.tensors.quantities import finite, mask_threshold
from trtbuild.data import Array, Arrays
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops

_MOST_PICKS = 32  # A TopK that picks more is ranking proposals, and not routing.
_MOST_RUNS = 8  # Each router gets this many runs to try its ties, the closest first.
_WORTH_TRYING = 1 / 3  # An error below this fraction of the tolerance is not worth a rerun.
_SCORE_ROUNDING = 0.1  # Rounding a score changes it by up to this fraction of the tolerance.
_UNFORCED = np.array(-1)


class Swap(NamedTuple):
    """A near tie in a TopK: in `row`, the index at position `place` could have been `rival`."""

    gap: float
    row: int
    place: int
    rival: int


@dataclass(frozen=True)
class Router:
    """Describes a TopK or ArgMax inside the graph, such as one that picks a token's experts."""

    scores: str
    choice: str
    axis: int
    sign: int
    """1 where the highest score wins, and -1 where the lowest does."""
    kind: tuple[int, object]
    """How many scores it picks, and out of how many."""
    follows_softmax: bool
    outputs: frozenset[str]
    """The names of the graph outputs that depend on the choice."""

    def picks(self, run: Arrays) -> Array:
        """Return a copy of the indices that this router picked in `run`, as [rows, k]."""
        picks = np.moveaxis(run[self.choice].reshape(self._kept_shape(run)), self.axis, -1)
        return picks.reshape(-1, picks.shape[-1]).copy()

    def as_choice(self, picks: Array, run: Arrays) -> Array:
        """Reshape indices of shape [rows, k] to the shape of the router node's output."""
        rows = np.moveaxis(run[self.scores], self.axis, -1).shape[:-1]
        return np.moveaxis(picks.reshape(*rows, -1), -1, self.axis).reshape(run[self.choice].shape)

    def near_ties(self, run: Arrays, tolerance: float) -> list[Swap]:
        """Return the picks that beat an unpicked score by less than `tolerance`, closest first."""
        scores, picks = np.moveaxis(run[self.scores], self.axis, -1).astype(float), self.picks(run)
        scores = scores.reshape(len(picks), -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            # The error arises in the logits, so small probabilities tie only if their logits do.
            scores = self.sign * (np.log(scores) if self.follows_softmax else scores)
            unmasked = np.ma.masked_where(~(np.abs(scores) < mask_threshold([scores])), scores)
            spread = unmasked.std(1, keepdims=True).filled(0)
            picked = np.take_along_axis(scores, picks, 1)
            size = 1 if self.follows_softmax else np.abs(finite(picked))
            widths = tolerance * (np.maximum(spread, np.median(spread)) + _SCORE_ROUNDING * size)
            np.put_along_axis(scores, picks, -np.inf, 1)
            rivals = np.argsort(-scores, 1)[:, :_MOST_RUNS]
            gaps = picked[:, :, None] - np.take_along_axis(scores, rivals, 1)[:, None]
            ties = np.argwhere(gaps <= widths[:, :, None]).tolist()
        return sorted(Swap(gaps[row, i, j], row, i, rivals[row, j]) for row, i, j in ties)

    def _kept_shape(self, run: Arrays) -> list[int]:
        shape = list(run[self.scores].shape)
        shape[self.axis] = -1
        return shape


class RoutedGraph:
    """Runs a graph with the choices of its inner TopK and ArgMax nodes (routers) overridden.

    The results include the routers' scores and choices, as well as the graph's outputs.
    """

    def __init__(self, graph: gs.Graph, handled: Collection[str]) -> None:
        """Find the graph's routers.

        `handled` names the index tensors to leave out, since their ties are resolved directly from
        the graph's outputs.
        """
        self._graph = graph
        found = [each for node in graph.nodes if (each := _router(graph, node))]
        # The last layer's router may be in `handled`. It is kept, since a swap in an earlier layer
        # changes its scores.
        inner = {each.kind for each in found if each.choice not in handled}
        self.routers = [each for each in found if each.kind in inner]

    def __call__(self, inputs: Arrays, forced: Arrays) -> Arrays:
        choices = {f"{r.choice}/forced": forced.get(r.choice, _UNFORCED) for r in self.routers}
        return self._session(inputs | choices)

    def resolve(self, inputs: Arrays, actual: Arrays, expected: Arrays, tolerance: float) -> Arrays:
        """Return the expected outputs, with the routers' near ties broken as in `actual`.

        Return {} if breaking the ties differently gets no closer to `actual`.
        """
        names = [
            name
            for name, values in expected.items()
            if actual[name].shape == values.shape and values.size and self.reaches(name)
        ]
        if not names:
            return {}
        search = _Rerouting(self, inputs, actual, {n: expected[n] for n in names}, tolerance)
        if not search.is_worth_trying:
            return {}
        for router in self.routers:  # A choice changes the scores of the routers after it.
            search.settle(router)
        return search.reference(search.run) if search.forced else {}

    def reaches(self, output: str) -> bool:
        return any(output in router.outputs for router in self.routers)

    @cached_property
    def _session(self) -> Session:
        graph = skeleton.copy(self._graph)
        tensors = {tensor.name: tensor for tensor in walk.tensors(graph)}
        for router in self.routers:
            scores, choice = tensors[router.scores], tensors[router.choice]
            node, op = choice.inputs[0], Ops(graph, f"{router.choice}/routed")
            graph.inputs.append(forced := gs.Variable(f"{router.choice}/forced", np.int64))
            *values, _ = node.outputs
            node.outputs = [gs.Variable(f"{each.name}/free", each.dtype) for each in node.outputs]
            op.replace(choice, op.Where(op.Less(forced, 0), node.outputs[-1], forced))
            if values:
                op.replace(values[0], op.GatherElements(scores, choice, axis=router.axis))
            shown = {tensor.name for tensor in graph.outputs}
            graph.outputs += [each for each in (scores, choice) if each.name not in shown]
        walk.tidy(graph)
        return Session(emulated(graph))


class _Rerouting:
    """Finds the router choices that bring the reference closest to the outputs under test."""

    def __init__(
        self, graph: RoutedGraph, inputs: Arrays, actual: Arrays, expected: Arrays, tolerance: float
    ) -> None:
        self._graph, self._inputs, self._tolerance = graph, inputs, tolerance
        self._actual, self._expected = actual, expected
        self._least_error = (_WORTH_TRYING * tolerance) ** 2
        self.forced: Arrays = {}

    @cached_property
    def _base(self) -> Arrays:
        return self._graph(self._inputs, {})

    @cached_property
    def run(self) -> Arrays:
        """The graph's outputs with the router choices that have been overridden so far."""
        return self._base

    @property
    def is_worth_trying(self) -> bool:
        """Return whether any output row has enough error to suggest a different router choice."""
        errors = (_squared_errors(self._actual[n], v) for n, v in self._expected.items())
        return any(np.atleast_1d(each).mean(-1).max() > self._least_error for each in errors)

    def reference(self, run: Arrays) -> Arrays:
        """Return the expected outputs, shifted by the effect of the overridden choices in `run`."""
        moved = dict(self._expected)
        for name, values in self._expected.items():
            before, after = self._base[name], run[name]
            if not before.shape == after.shape == values.shape:
                continue
            if values.dtype.kind in "biu":
                moved[name] = np.where(before == after, values, after).astype(values.dtype)
            else:
                moved[name] = np.asarray(values + finite(after) - finite(before), values.dtype)
        return moved

    def settle(self, router: Router) -> None:
        """Try breaking a router's near ties the other way, and keep the swaps that lower the error.

        A swap mostly affects its own token or batch item, so one run tests a swap in each of them.
        """
        names = [name for name in self._expected if name in router.outputs]
        if not names or not self.run[router.choice].size:
            return
        picks = router.picks(self.run)
        counts = {name: _count_parts(self._expected[name].shape, len(picks)) for name in names}
        parts = max(counts.values())
        names = [name for name in names if counts[name] == parts]

        def errors_of(run: Arrays) -> Array:
            reference = self.reference(run)
            errors = (_squared_errors(self._actual[name], reference[name]) for name in names)
            return np.sum([each.reshape(parts, -1).mean(1) for each in errors], 0)

        def run_with(swaps: Collection[Swap]) -> tuple[Arrays, Arrays]:
            swapped = picks.copy()
            for swap in swaps:
                swapped[swap.row, swap.place] = swap.rival
            forced = self.forced | {router.choice: router.as_choice(swapped, self.run)}
            return forced, self._graph(self._inputs, forced)

        queues, errors = defaultdict(list), errors_of(self.run)
        for swap in router.near_ties(self.run, self._tolerance):
            queues[swap.row * parts // len(picks)].append(swap)
        for turn in itertools.islice(itertools.zip_longest(*queues.values()), _MOST_RUNS):
            tried = {
                part: swap
                for part, swap in zip(queues, turn, strict=True)
                if swap and errors[part] > self._least_error and swap.rival not in picks[swap.row]
            }
            if not tried:
                continue
            forced, run = run_with(tried.values())
            found = errors_of(run)
            if better := [swap for part, swap in tried.items() if found[part] < errors[part]]:
                self.forced, self.run = (
                    run_with(better) if len(better) < len(tried) else (forced, run)
                )
                picks, errors = router.picks(self.run), errors_of(self.run)


def _router(graph: gs.Graph, node: gs.Node) -> Router | None:
    if node.op not in ("ArgMax", "ArgMin", "TopK") or node.domain or graph.opset < 11:
        return None
    scores, choice = node.inputs[0], node.outputs[-1]
    count = walk.scalar(node.inputs[1]) if node.op == "TopK" else 1
    if not walk.is_float(scores) or not choice.outputs or not count or count > _MOST_PICKS:
        return None
    reached = walk.downstream(graph, [choice])
    source = walk.producer(scores)
    while source and source.op in ("Cast", "Reshape"):
        source = walk.producer(source.inputs[0])
    axis = node.attrs.get("axis", -1 if node.op == "TopK" else 0)
    return Router(
        scores=scores.name,
        choice=choice.name,
        axis=axis,
        sign=-1 if node.op == "ArgMin" or node.attrs.get("largest") == 0 else 1,
        kind=(count, scores.shape[axis] if scores.shape else None),
        follows_softmax=source is not None and source.op == "Softmax",
        outputs=frozenset(tensor.name for tensor in graph.outputs if id(tensor) in reached),
    )


def _count_parts(shape: tuple[int, ...], rows: int) -> int:
    """Return how many slices of an output a router with `rows` rows affects independently.

    That is one per token if the shape allows it, otherwise one per batch item, otherwise 1.
    """
    if any(math.prod(shape[:end]) == rows for end in range(1, len(shape))):
        return rows
    return shape[0] if shape and rows % shape[0] == 0 else 1


def _squared_errors(actual: Array, expected: Array) -> Array:
    """Return each element's squared error, divided by the mean square of `expected`.

    For integers, return 1 where they differ and 0 elsewhere.
    """
    if expected.dtype.kind in "biu":
        return np.asarray(actual != expected, float)
    values = finite(expected)
    unmasked = values[np.abs(values) < mask_threshold([values])]
    power = np.square(unmasked).sum() / max(unmasked.size, 1)
    return np.asarray(np.square(finite(actual) - values) / (power or 1))
