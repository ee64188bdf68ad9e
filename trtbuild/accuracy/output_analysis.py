"""What a model's outputs mean to their reader, learned from its graph and the reference."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.accuracy.detection import detectors
from trtbuild.accuracy.detection.detectors import Detector
from trtbuild.accuracy.tensors import segments
from trtbuild.accuracy.tensors.quantities import Layout
from trtbuild.accuracy.tensors.rounding_noise import Noise
from trtbuild.accuracy.ties.near_ties import Nudged, Ties
from trtbuild.accuracy.ties.selection_ops import NMS
from trtbuild.data import Array, Arrays
from trtbuild.data.edge_cases import FLAT, GUESSES
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.recipe.precision import Precision

ONE_HEAD = np.zeros((), np.uint8)


def interpreted(graph: gs.Graph, cases: Sequence[Case]) -> list[Case]:
    """The cases, each with a reading of its outputs. `graph` is the model before any lowering."""
    if any(case.reading for case in cases) or not any(case.expected for case in cases):
        return list(cases)
    return Meaning(graph).read(cases)


class Meaning:
    def __init__(self, graph: gs.Graph) -> None:
        self.graph = skeleton.copy(graph)  # the passes rewrite the caller's in place
        self.heads = {tensor.name: segments.heads_of(tensor) for tensor in self.graph.outputs}
        self.nudged = Nudged(self.graph)
        self.noise = Noise(self.graph)
        self.layouts: dict[str, Layout] = {}
        self.detector: Detector | None = None

    def read(self, cases: Sequence[Case]) -> list[Case]:
        """The first cases that are read set the layouts, so that later ones are judged alike."""
        answered = [case for case in cases if case.expected]
        floats = [
            name
            for name, values in answered[0].expected.items()
            if values.dtype.kind not in "biu" or self.is_rounded(name)
        ]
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
                found_heads, answers = (
                    [segments.Head()],
                    [(values, ONE_HEAD) for values, _ in answers],
                )
            usual = [a for a, case in zip(answers, answered, strict=True) if not case.is_edge_case]
            # On an input of a guessed scale, ordinary values may grow as large as mask values.
            pairs = zip(answers, answered, strict=True)
            unscaled = [values for (values, _), case in pairs if case.point.kind not in GUESSES]
            self.layouts[name] = Layout.of(found_heads, usual or answers, unscaled)
        self.detector = self.detector or self._own_detector([case.expected for case in answered])
        readings = (Reading(self, c, found) for c, found in zip(answered, sources, strict=True))
        return [replace(case, reading=next(readings)) if case.expected else case for case in cases]

    def is_rounded(self, name: str) -> bool:
        """Whether an output is a float that was rounded or cast to an integer."""
        return any(each.rounds and name in each.results for each in self.nudged.decisions)

    def _own_detector(self, answers: Sequence[Arrays]) -> Detector | None:
        """Exporters put the op in a branch of an If, which is why bodies count."""
        for outer in reversed(self.graph.nodes):
            inside = [node for body in walk.bodies(outer) for node in walk.nodes(body)]
            for node in (each for each in (outer, *inside) if each.op == NMS):
                reached = walk.downstream(self.graph, outer.outputs)
                outputs = [tensor.name for tensor in self.graph.outputs if id(tensor) in reached]
                return detectors.of_model(node, outputs, answers)
        return None

    def _sources(self, names: list[str], cases: Sequence[Case]) -> list[Arrays]:
        """For each case, the head of each element of these outputs.

        A graph that does not run, or gives other shapes, is for the check itself to report.
        """
        with suppress(CannotLoad, RunFailed):
            if names:
                session = segments.labelling(self.graph, names)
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

    def __init__(self, meaning: Meaning, case: Case, sources: Arrays) -> None:
        self.meaning, self._inputs, self._sources = meaning, case.inputs, sources
        self._is_flat, self._is_guess = case.point.kind in FLAT, case.point.kind in GUESSES
        self._noise: dict[str, Arrays] = {}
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

    def is_a_toss_up(self, name: str) -> bool:
        """On a flat or extreme input most scores tie, so TopK or NMS may pick any rows."""
        picking = (each for each in self.meaning.nudged.decisions if each.picks_rows)
        return (self._is_flat or self._is_guess) and any(name in each.outputs for each in picking)

    def across_ties(
        self, actual: Arrays, expected: Arrays, precision: Precision, tolerance: float
    ) -> Arrays:
        """The reference, on the side of each near tie that `actual` took."""
        ties = Ties(self.meaning.nudged, self._inputs, precision, tolerance)
        with suppress(CannotLoad, RunFailed):
            return expected | self._ties.setdefault((precision, tolerance), ties).settled(
                actual, expected
            )
        return expected

    def noise(self, precision: Precision) -> Arrays:
        """How far rounding moves each element of the reference itself."""
        source, names = self.meaning.noise, self.meaning.layouts.keys()
        key = precision if self._is_flat or self._is_guess else Precision.FP32
        if key in self._noise:
            return self._noise[key]
        if self._is_flat:
            self._noise[key] = source.of_sums(self._inputs, names, key)
        elif self._is_guess:
            self._noise[key] = source.of_arithmetic(self._inputs, names, key)
        else:
            self._noise[key] = source.of_inputs(self._inputs, names)
        return self._noise[key]


def _compact(labels: Array) -> Array:
    """The same labels, with a size of 1 along each axis that they do not vary on."""
    for axis in range(labels.ndim if labels.size else 0):
        if (labels == (first := labels.take([0], axis))).all():
            labels = first
    return labels
