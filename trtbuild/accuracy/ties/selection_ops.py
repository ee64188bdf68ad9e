"""Finds the selection ops near a graph's outputs: ArgMax, TopK, NMS, thresholds and rounding.

Picking a heatmap's peaks, with `x == max_pool(x)`, counts as a selection too.

Where scores nearly tie, rounding may change what such an op selects, and both results are right. To
find the other valid results, the scores are perturbed by about the size of a rounding error.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.tensors.float_errors import least_probability
from trtbuild.accuracy.tensors.quantities import mask_threshold
from trtbuild.accuracy.tensors.segments import RESHAPES, Segment, segments_of
from trtbuild.data import Array, Arrays
from trtbuild.graph import cost, walk
from trtbuild.recipe.precision import Precision

NMS = "NonMaxSuppression"
_PICKS = ("ArgMax", "ArgMin", "TopK", NMS)
_THRESHOLDS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ROUNDINGS = ("Ceil", "Floor", "Round")
_SIGN = "Sign"
PEAKS = "Equal"
# Each perturbation lowers the peaks by this fraction of a tie's width. There are several sizes,
# since lowering one peak can hide or reveal others.
_PEAK_STEPS = {"peaks": 1, "close peaks": 1 / 4, "closest peaks": 1 / 16}
_PLAIN = Segment()
PERTURBATIONS = ("up", "down", "picked", "runners-up", "even", "odd", *_PEAK_STEPS)
"""The ways to perturb scores: move all up or down, or demote the scores at certain ranks."""


@dataclass(frozen=True)
class SelectionOp:
    """Describes a node that makes a discrete choice from float scores, such as ArgMax or TopK."""

    op: str
    scores: str
    choice: str
    axis: int
    sign: int
    """1 where the highest score wins, and -1 where the lowest does."""
    outputs: frozenset[str]
    """The names of the graph outputs that depend on this op."""
    threshold: str | None = None
    """The name of the tensor that a comparison op compares the scores with."""
    segment: Segment = _PLAIN
    results: frozenset[str] = frozenset()
    """The graph outputs that are this op's result, with no arithmetic after it."""
    queries: tuple[tuple[str, int], ...] = ()
    """For a TopK that picks a decoder's queries, the name and query axis of each output."""

    @property
    def picks(self) -> bool:
        return self.op in _PICKS

    @property
    def picks_entries(self) -> bool:
        return self.op in ("TopK", NMS)

    @property
    def rounds(self) -> bool:
        return self.op in (*_ROUNDINGS, "Cast")

    def widths(self, run: Arrays, precision: Precision, tolerance: float) -> Array:
        """Return, for each score, how close another score must be to count as a near tie."""
        scores = run[self.scores].astype(float)
        if np.array_equal(scores, np.round(scores)):  # Rounding does not change masks and counts.
            return np.full_like(scores, 1e-6 if self.op == "TopK" else 0)
        margins = scores - run[self.threshold] if self.threshold else scores
        axis = self.axis if self.picks else None
        ordinary = np.abs(margins) < mask_threshold([margins])
        count = np.maximum(ordinary.sum(axis, keepdims=True), 1)
        mean = np.where(ordinary, margins, 0).sum(axis, keepdims=True) / count
        # The order of queries does not matter, so their scores get an output's full tolerance.
        centred = np.where(ordinary, margins - (0 if self.queries else mean), 0)
        spread = np.sqrt(np.square(centred).sum(axis, keepdims=True) / count)
        # A row of two tied classes has no spread, so the median row's spread is the floor.
        scale = np.maximum(np.maximum(spread, np.median(spread)), np.abs(centred) / 2)
        # Probabilities that were sliced from a tensor with boxes are recognised by their range.
        least = least_probability(self.segment, scores, precision)
        if least or (self.picks and 0 <= scores.min() <= scores.max() <= 1):
            scale = np.maximum(scale, np.maximum(2 * scores * (1 - scores), least))
        return tolerance * scale

    def perturbation(self, kind: str, run: Arrays, widths: Array) -> Array | None:
        """Return offsets for the scores that break near ties in one way, named by `kind`.

        `kind` is one of `PERTURBATIONS`. Return None if it cannot change this op's result.
        """
        scores = run[self.scores]
        if self.op == PEAKS and kind in _PEAK_STEPS:
            return -_PEAK_STEPS[kind] * widths * run[self.choice] * (scores != 0)
        if self.op == PEAKS or kind in _PEAK_STEPS:
            return None
        if kind in ("up", "down"):
            step = widths if kind == "up" else -widths
            if self.threshold:  # A score that equals the threshold, like a Relu's zero, is exact.
                return np.where(scores == run[self.threshold], 0, step)
            if self.picks:
                return step if self.op == NMS else None
            if self.op == _SIGN:
                return np.where(scores == 0, 0, step)
            return np.where(scores == np.round(scores), 0, step.clip(-0.5, 0.5))
        if not self.picks:
            return None
        order = np.argsort(-self.sign * scores.astype(float), self.axis, kind="stable")
        ranks = np.argsort(order, self.axis)
        count = run[self.choice].shape[self.axis] if self.op == "TopK" else 1
        demoted = {"picked": ranks < count, "runners-up": ranks < 2 * count}.get(kind)
        if self.op == NMS and kind == "picked":
            demoted = np.zeros(scores.shape, bool)
            demoted[tuple(run[self.choice].T)] = True
        if demoted is None:
            demoted = ranks % 2 == (1 if kind == "odd" else 0)
        return -self.sign * widths * demoted

    def picked(self, values: Array, run: Arrays) -> Array:
        """Return the elements that TopK or NMS picked, from an array shaped like the scores."""
        if self.op == NMS:
            return values[tuple(run[self.choice].T)]
        return np.take_along_axis(values, run[self.choice], self.axis)


def find(graph: gs.Graph) -> list[SelectionOp]:
    """Return the ArgMax, TopK, NMS, threshold and rounding ops near the outputs, last first."""
    found = list(_near_the_outputs(graph))
    return found if any(each.picks_entries for each in found) else found + _of_queries(graph)


def _of_queries(graph: gs.Graph) -> list[SelectionOp]:
    """Find the TopK with which a detection transformer picks its decoder's queries."""
    for node in (each for each in reversed(graph.nodes) if each.op == "TopK"):
        scores, count = node.inputs[0], walk.scalar(walk.optional(node, 1))
        if count is None or len(scores.shape or ()) != 2 or node.attrs.get("axis", -1) % 2 != 1:
            continue
        reached = walk.downstream(graph, node.outputs)
        axes = {
            tensor.name: list(tensor.shape).index(count, 1)
            for tensor in graph.outputs
            if id(tensor) in reached and count in (tensor.shape or [])[1:-1]
        }
        if axes:
            sign = 1 if node.attrs.get("largest", 1) else -1
            choice, queries = node.outputs[1].name, tuple(axes.items())
            return [
                SelectionOp("TopK", scores.name, choice, 1, sign, frozenset(axes), queries=queries)
            ]
    return []


def _near_the_outputs(graph: gs.Graph) -> Iterator[SelectionOp]:
    """Yield the ArgMax, TopK and similar ops that follow the graph's last layers with weights."""
    reached = {id(tensor): {tensor.name} for tensor in graph.outputs}
    inner: set[int] = set()
    for node in reversed(walk.in_order(graph)):
        outputs = frozenset().union(*(reached.get(id(tensor), ()) for tensor in node.outputs))
        has_weights = node.op in (*cost.MATMULS_AND_CONVS, "GRU", "LSTM", "RNN") and any(
            isinstance(tensor, gs.Constant) for tensor in node.inputs
        )
        if has_weights or any(id(tensor) in inner for tensor in node.outputs):
            inner |= set(map(id, node.inputs))
            continue
        for tensor in walk.operands(node):
            reached.setdefault(id(tensor), set()).update(outputs)
        direct = frozenset(t.name for t in graph.outputs if _is_result(t, node))
        if _is_selection(node, is_last=bool(direct)):
            scores, *others = _operands(node)
            segments = segments_of(scores)
            yield SelectionOp(
                op=node.op,
                scores=scores.name,
                choice=node.outputs[-1].name,
                axis=node.attrs.get("axis", 0 if node.op.startswith("Arg") else -1),
                sign=-1 if node.op == "ArgMin" or node.attrs.get("largest") == 0 else 1,
                outputs=outputs,
                threshold=others[0].name if others else None,
                segment=segments[0]
                if all(segment.is_probability for segment in segments)
                else _PLAIN,
                results=direct,
            )


def _operands(node: gs.Node) -> list[gs.Tensor]:
    """Return the node's scores, followed by its threshold if it is a comparison."""
    if node.op in _THRESHOLDS:
        return sorted(node.inputs, key=lambda tensor: isinstance(tensor, gs.Constant))
    if pool_of(node):
        return [next(t for t in node.inputs if not walk.producer(_unreshaped(t), "MaxPool"))]
    return [node.inputs[1 if node.op == NMS else 0]]


def pool_of(node: gs.Node) -> gs.Node | None:
    """Return the MaxPool, if the node computes `x == max_pool(x)`."""
    if node.op != PEAKS:
        return None
    for one, other in (node.inputs, node.inputs[::-1]):
        pool = walk.producer(_unreshaped(other), "MaxPool")
        if pool and _unreshaped(pool.inputs[0]) is _unreshaped(one):
            return pool
    return None


def _unreshaped(tensor: gs.Tensor) -> gs.Tensor:
    while producer := walk.producer(tensor, *RESHAPES):
        tensor = producer.inputs[0]
    return tensor


def _is_selection(node: gs.Node, *, is_last: bool) -> bool:
    """Return whether a node makes a discrete choice. Rounding counts only if it is an output."""
    if pool_of(node):
        return True
    if node.op not in (*_PICKS, *_THRESHOLDS, *_ROUNDINGS, _SIGN, "Cast"):
        return False
    scores = _operands(node)[0]
    if isinstance(scores, gs.Constant) or node.op in _PICKS:
        return isinstance(scores, gs.Variable)
    rounds = node.op in _ROUNDINGS or "int" in str(walk.dtype_of(node.outputs[0]))
    return walk.is_float(scores) and (node.op in (*_THRESHOLDS, _SIGN) or (rounds and is_last))


def _is_result(output: gs.Tensor, node: gs.Node) -> bool:
    """Return whether a graph output is the node's last output, with no arithmetic after it."""
    if node.op not in (*_PICKS, *_ROUNDINGS, "Cast"):
        return False
    passed = RESHAPES if node.op in _PICKS else (*RESHAPES, "Clip", "Transpose")
    while output is not node.outputs[-1] and (producer := walk.producer(output, *passed)):
        output = producer.inputs[0]
    return output is node.outputs[-1]
