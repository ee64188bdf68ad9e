"""Holds what the comparators know about a model's outputs. `output_analysis.py` fills it in."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.accuracy.detection.detectors import Detector
from trtbuild.accuracy.tensors.quantities import QuantityLayout
from trtbuild.accuracy.tensors.rounding_noise import RoundingNoise
from trtbuild.accuracy.tensors.segments import segments_of
from trtbuild.accuracy.ties.near_ties import PerturbableGraph, Ties
from trtbuild.accuracy.ties.routing import RoutedGraph
from trtbuild.data import Array, Arrays
from trtbuild.data.edge_cases import FLAT, SCALE_GUESSES
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.projections import with_plain_matmuls
from trtbuild.recipe.precision import Precision

ONE_SEGMENT = np.zeros((), np.uint8)


class ModelFacts:
    """Holds what the graph reveals about a model's outputs, such as which ones depend on a TopK."""

    def __init__(self, graph: gs.Graph) -> None:
        # The passes change the caller's graph in place.
        self.graph = with_plain_matmuls(skeleton.copy(graph))
        self.segments = {tensor.name: segments_of(tensor) for tensor in self.graph.outputs}
        self.perturbable = PerturbableGraph(self.graph)
        self.routed = RoutedGraph(self.graph, [each.choice for each in self.perturbable.selections])
        self.noise = RoundingNoise(self.graph)
        self.layouts: dict[str, QuantityLayout] = {}
        self.detector: Detector | None = None

    def is_rounded(self, name: str) -> bool:
        """Return whether an output is a float that was rounded or cast to an integer."""
        return any(each.rounds and name in each.results for each in self.perturbable.selections)


class CaseFacts:
    """Tells the comparators about one test case's outputs, such as their rounding noise.

    Some answers need extra runs of the model, which are made only on demand.
    """

    def __init__(
        self,
        model: ModelFacts,
        kind: str,
        inputs: Arrays,
        segment_ids: Arrays,
        *,
        allows_noise: bool,
    ) -> None:
        self._allows_noise = allows_noise
        self.model, self._inputs, self._segment_ids = model, inputs, segment_ids
        self._is_flat, self._is_guess = kind in FLAT, kind in SCALE_GUESSES
        self._noise: dict[Precision, Arrays] = {}
        self._ties: dict[tuple[Precision, float], Ties] = {}

    def segment_ids(self, name: str, shape: tuple[int, ...]) -> Array:
        """Return for each element of an output the index of the joined tensor that it comes from.

        The result is resized to `shape`, since the outputs of NMS vary in length.
        """
        segment_ids = self._segment_ids.get(name, ONE_SEGMENT)
        if len(self.model.layouts[name].segments) == 1 or not segment_ids.size:
            return ONE_SEGMENT
        for axis, size in enumerate(segment_ids.shape):
            if size not in (1, shape[axis]):
                segment_ids = segment_ids.take(np.arange(shape[axis]), axis, mode="clip")
        return segment_ids

    def depends_on_selection(self, name: str) -> bool:
        """Return whether an output depends on an ArgMax, TopK, NMS, threshold or rounding op."""
        selections = self.model.perturbable.selections
        return any(name in each.outputs for each in selections) or self.model.routed.reaches(name)

    def is_thresholded(self, name: str) -> bool:
        """Return whether an output is computed as `Where(x > threshold, x, ...)`, or the like."""
        output = next((each for each in self.model.graph.outputs if each.name == name), None)
        where = None if output is None else walk.producer(output, "Where")
        return where is not None and any(
            each.threshold and [each.choice, each.scores] == [t.name for t in where.inputs[:2]]
            for each in self.model.perturbable.selections
        )

    def has_arbitrary_picks(self, name: str) -> bool:
        """Return whether an output's order is too arbitrary to compare on this test case.

        That holds after a TopK or NMS on an input where most scores tie, such as a blank image.
        """
        picking = (each for each in self.model.perturbable.selections if each.picks_entries)
        return (self._is_flat or self._is_guess) and any(name in each.outputs for each in picking)

    def resolve_ties(
        self, actual: Arrays, expected: Arrays, precision: Precision, tolerance: float
    ) -> Arrays:
        """Return the reference with each near tie broken in the same way as in `actual`."""
        ties = Ties(self.model.perturbable, self._inputs, precision, tolerance)
        ties = self._ties.setdefault((precision, tolerance), ties)
        with suppress(CannotLoad, RunFailed):
            rerouted = self.model.routed.resolve(self._inputs, actual, expected, tolerance)
            expected = expected | rerouted
        with suppress(CannotLoad, RunFailed):
            return expected | ties.resolve(actual, expected)
        return expected

    def noise(self, precision: Precision) -> Arrays:
        """Return how far rounding alone can move each element of the reference outputs."""
        if not self._allows_noise:
            return {}
        source, names = self.model.noise, self.model.layouts.keys()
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
