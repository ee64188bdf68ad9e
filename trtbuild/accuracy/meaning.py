"""What a model's outputs mean to their reader, learned from its graph and the reference."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy import heads
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.near_ties import Nudged, Ties
from trtbuild.accuracy.quantities import Layout, finite
from trtbuild.accuracy.session import CannotLoad, RunFailed, Session
from trtbuild.data import Array, Arrays
from trtbuild.graph import skeleton

ONE_HEAD = np.zeros((), np.uint8)
_JITTERS = 3
_JITTER = 2.0**-22  # two steps of fp32


def interpreted(graph: gs.Graph, cases: Sequence[Case]) -> list[Case]:
    """The cases, each with a reading of its outputs. `graph` is the model before any lowering."""
    if any(case.reading for case in cases) or not any(case.expected for case in cases):
        return list(cases)
    return Meaning(graph).read(cases)


class Meaning:
    def __init__(self, graph: gs.Graph) -> None:
        self.graph = skeleton.copy(graph)  # the passes rewrite the caller's in place
        self.heads = {tensor.name: heads.heads_of(tensor) for tensor in self.graph.outputs}
        self.nudged = Nudged(self.graph)
        self.layouts: dict[str, Layout] = {}

    def read(self, cases: Sequence[Case]) -> list[Case]:
        """The first cases that are read set the layouts, so that later ones are judged alike."""
        answered = [case for case in cases if case.expected]
        floats = [n for n, values in answered[0].expected.items() if values.dtype.kind not in "biu"]
        sources = self._sources(
            [name for name in floats if len(self.heads.get(name, ())) > 1], answered
        )
        for name in (each for each in floats if each not in self.layouts):
            answers = [
                (case.expected[name], found.get(name, ONE_HEAD))
                for case, found in zip(answered, sources, strict=True)
            ]
            found_heads = self.heads.get(name, [])
            if len(found_heads) != 1 and not all(name in found for found in sources):
                found_heads, answers = [heads.Head()], [(values, ONE_HEAD) for values, _ in answers]
            self.layouts[name] = Layout.of(found_heads, answers)
        readings = (
            Reading(self, c.inputs, found) for c, found in zip(answered, sources, strict=True)
        )
        return [replace(case, reading=next(readings)) if case.expected else case for case in cases]

    @cached_property
    def session(self) -> Session:
        return Session(emulated(self.graph))

    def _sources(self, names: list[str], cases: Sequence[Case]) -> list[Arrays]:
        """For each case, the head of each element of these outputs.

        A graph that does not run, or gives other shapes, is for the check itself to report.
        """
        with suppress(CannotLoad, RunFailed):
            if names:
                session = heads.labelling(self.graph, names)
                return [
                    {
                        n: _compact(v)
                        for n, v in session(c.inputs).items()
                        if v.shape == c.expected[n].shape
                    }
                    for c in cases
                ]
        return [{} for _ in cases]


class Reading:
    """The meaning of one case's outputs. What needs more runs of the model waits until asked."""

    def __init__(self, meaning: Meaning, inputs: Arrays, sources: Arrays) -> None:
        self.meaning, self._inputs, self._sources = meaning, inputs, sources
        self._ties: dict[tuple[str, float], Ties] = {}

    def sources(self, name: str, shape: tuple[int, ...]) -> Array:
        """The head of each element. NMS may leave an output with another number of rows."""
        sources = self._sources.get(name, ONE_HEAD)
        if len(self.meaning.layouts[name].heads) == 1 or not sources.size:
            return ONE_HEAD
        for axis, size in enumerate(sources.shape):
            if size not in (1, shape[axis]):
                sources = sources.take(np.arange(shape[axis]), axis, mode="clip")
        return sources

    def is_decided(self, name: str) -> bool:
        """Whether an output depends on a choice that rounding may turn."""
        return any(name in decision.outputs for decision in self.meaning.nudged.decisions)

    def across_ties(
        self, actual: Arrays, expected: Arrays, precision: str, tolerance: float
    ) -> Arrays:
        """The reference, on the side of each near tie that `actual` took."""
        ties = Ties(self.meaning.nudged, self._inputs, precision, tolerance)
        with suppress(CannotLoad, RunFailed):
            return expected | self._ties.setdefault((precision, tolerance), ties).settled(
                actual, expected
            )
        return expected

    @cached_property
    def noise(self) -> Arrays:
        """How far each element of the reference moves when its inputs move by fp32's rounding."""
        rng = np.random.default_rng(0)

        def jittered(values: Array) -> Array:
            if values.dtype.kind != "f":
                return values
            moved = values * (1 + rng.uniform(-_JITTER, _JITTER, values.shape))
            return np.where(values == np.round(values), values, moved)  # a mask must stay one

        noise: Arrays = {}
        with suppress(CannotLoad, RunFailed):
            still = self.meaning.session(self._inputs)
            for _ in range(_JITTERS):
                moved = self.meaning.session({k: jittered(v) for k, v in self._inputs.items()})
                for name in self.meaning.layouts.keys() & moved.keys():
                    if moved[name].shape == still[name].shape:
                        step = np.nan_to_num(np.abs(finite(moved[name]) - finite(still[name])))
                        noise[name] = np.maximum(step, noise.get(name, 0))
        return {name: _evened(steps) for name, steps in noise.items()}


def _evened(noise: Array) -> Array:
    """An element may stay still by chance, so each gets the noise of its quietest slice too."""
    if not noise.size or not noise.ndim:
        return noise
    axes = [axis for axis, size in enumerate(noise.shape) if size > 1]
    slices = [noise.mean(tuple(set(axes) - {a}), keepdims=True) for a in axes if len(axes) > 1]
    return np.maximum(noise, reduce(np.minimum, slices, noise.mean()))


def _compact(labels: Array) -> Array:
    """The same labels, with a size of 1 along each axis that they do not vary on."""
    for axis in range(labels.ndim if labels.size else 0):
        if (labels == (first := labels.take([0], axis))).all():
            labels = first
    return labels
