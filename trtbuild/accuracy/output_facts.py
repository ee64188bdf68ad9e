"""Holds what the comparators know about a model's outputs. `output_analysis.py` fills it in."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.accuracy.detection.detectors import Detector
from trtbuild.accuracy.tensors import segments
from trtbuild.accuracy.tensors.quantities import Layout
from trtbuild.accuracy.tensors.rounding_noise import Noise
from trtbuild.accuracy.ties.near_ties import Nudged, Ties
from trtbuild.data import Array, Arrays
from trtbuild.data.edge_cases import FLAT, GUESSES
from trtbuild.graph.io import skeleton
from trtbuild.recipe.precision import Precision

ONE_HEAD = np.zeros((), np.uint8)


class Meaning:
    def __init__(self, graph: gs.Graph) -> None:
        self.graph = skeleton.copy(graph)  # the passes rewrite the caller's in place
        self.heads = {tensor.name: segments.heads_of(tensor) for tensor in self.graph.outputs}
        self.nudged = Nudged(self.graph)
        self.noise = Noise(self.graph)
        self.layouts: dict[str, Layout] = {}
        self.detector: Detector | None = None

    def is_rounded(self, name: str) -> bool:
        """Whether an output is a float that was rounded or cast to an integer."""
        return any(each.rounds and name in each.results for each in self.nudged.decisions)


class Reading:
    """The meaning of one case's outputs. What needs more runs of the model waits until asked."""

    def __init__(self, meaning: Meaning, kind: str, inputs: Arrays, sources: Arrays) -> None:
        self.meaning, self._inputs, self._sources = meaning, inputs, sources
        self._is_flat, self._is_guess = kind in FLAT, kind in GUESSES
        self._noise: dict[Precision, Arrays] = {}
        self._ties: dict[tuple[Precision, float], Ties] = {}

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
        ties = self._ties.setdefault((precision, tolerance), ties)
        with suppress(CannotLoad, RunFailed):
            return expected | ties.settled(actual, expected)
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
