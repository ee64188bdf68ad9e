"""Near ties in ArgMax and TopK, where rounding may pick either index and both are right."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case, Ranking
from trtbuild.accuracy.emulation import exposing
from trtbuild.data import Array
from trtbuild.graph import walk

_KEEP_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def with_rankings(graph: gs.Graph, cases: Sequence[Case]) -> list[Case]:
    """The cases, each with the scores behind those of the graph's outputs that are indices."""
    pickers = {tensor.name: node for tensor in graph.outputs if (node := _picker(tensor))}
    if not pickers or not any(case.expected for case in cases):
        return list(cases)
    session = exposing(graph, [node.inputs[0].name for node in pickers.values()])

    def ranked(case: Case) -> Case:
        scores = session(case.inputs)
        rankings = {
            name: Ranking(
                scores[node.inputs[0].name], node.attrs.get("axis", -1 if node.op == "TopK" else 0)
            )
            for name, node in pickers.items()
        }
        return replace(case, rankings=rankings)

    return [ranked(case) if case.expected else case for case in cases]


def settled(actual: Array, expected: Array, ranking: Ranking, tolerance: float) -> Array:
    """`actual`, with the expected index in place of each one whose score is a near tie with it."""
    scores, axis = ranking.scores.astype(float), ranking.axis
    if not actual.size or not 0 <= actual.min() <= actual.max() < scores.shape[axis]:
        return actual
    shape = list(scores.shape)
    shape[axis] = -1
    chosen, wanted = (array.reshape(shape).astype(np.intp) for array in (actual, expected))
    with np.errstate(invalid="ignore"):
        gap = np.take_along_axis(scores, chosen, axis) - np.take_along_axis(scores, wanted, axis)
    finite = np.ma.masked_invalid(scores)
    # A row of two tied classes has no spread of its own, so the median row sets the least scale.
    spread = np.ma.filled(finite.std(axis, keepdims=True), 0)
    is_tie = np.abs(gap) <= tolerance * np.maximum(spread, np.median(spread))
    ordered = np.sort(chosen, axis)
    repeats = (np.diff(ordered, axis=axis) == 0).any(axis, keepdims=True)
    return np.where(is_tie & ~repeats, wanted, chosen).reshape(actual.shape)


def _picker(tensor: gs.Tensor) -> gs.Node | None:
    while node := walk.producer(tensor, *_KEEP_ORDER):
        tensor = node.inputs[0]
    node = walk.producer(tensor, "ArgMax", "ArgMin", "TopK")
    is_index = node and tensor is node.outputs[-1] and isinstance(node.inputs[0], gs.Variable)
    return node if is_index else None
