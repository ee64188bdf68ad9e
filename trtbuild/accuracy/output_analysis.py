"""Attaches to each case what its graph and its reference show about the outputs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.accuracy.detection import detectors
from trtbuild.accuracy.detection.detectors import Detector
from trtbuild.accuracy.output_facts import ONE_SEGMENT, CaseFacts, ModelFacts
from trtbuild.accuracy.tensors.quantities import QuantityLayout
from trtbuild.accuracy.tensors.segments import Segment, segment_id_session
from trtbuild.accuracy.ties.selection_ops import NMS
from trtbuild.data import Arrays
from trtbuild.data.arrays import collapsed
from trtbuild.data.edge_cases import GUESSES
from trtbuild.graph import walk


def interpreted(graph: gs.Graph, cases: Sequence[Case]) -> list[Case]:
    """The cases, each with a reading of its outputs. `graph` is the model before any lowering."""
    if any(case.facts for case in cases) or not any(case.expected for case in cases):
        return list(cases)
    return with_facts(ModelFacts(graph), cases)


def with_facts(model: ModelFacts, cases: Sequence[Case]) -> list[Case]:
    """The first cases that are read set the layouts, so that later ones are judged alike."""
    with_reference = [case for case in cases if case.expected]
    floats = [
        name
        for name, values in with_reference[0].expected.items()
        if values.dtype.kind not in "biu" or model.is_rounded(name)
    ]
    mixed = [name for name in floats if len(model.segments.get(name, ())) > 1]
    segment_ids = _segment_ids(model.graph, mixed, with_reference)
    for name in floats:
        if name not in model.layouts:
            model.layouts[name] = _layout(
                name, model.segments.get(name, []), with_reference, segment_ids
            )
    model.detector = model.detector or _built_in_detector(model.graph, with_reference)
    facts = (
        CaseFacts(model, case.point.kind, case.inputs, found)
        for case, found in zip(with_reference, segment_ids, strict=True)
    )
    return [replace(case, facts=next(facts)) if case.expected else case for case in cases]


def _layout(
    name: str, segments: list[Segment], cases: Sequence[Case], segment_ids: Sequence[Arrays]
) -> QuantityLayout:
    if len(segments) != 1 and not all(name in found for found in segment_ids):
        segments, segment_ids = [Segment()], [{} for _ in cases]
    references = [
        (case.expected[name], found.get(name, ONE_SEGMENT))
        for case, found in zip(cases, segment_ids, strict=True)
    ]
    usual = [
        answer for answer, case in zip(references, cases, strict=True) if not case.is_edge_case
    ]
    # On an input of a guessed scale, ordinary values may grow as large as mask values.
    unscaled = [case.expected[name] for case in cases if case.point.kind not in GUESSES]
    return QuantityLayout.of(segments, usual or references, unscaled)


def _built_in_detector(graph: gs.Graph, cases: Sequence[Case]) -> Detector | None:
    """Exporters put the op in a branch of an If, which is why bodies count."""
    for outer in reversed(graph.nodes):
        inside = [node for body in walk.bodies(outer) for node in walk.nodes(body)]
        if nms := next((node for node in (outer, *inside) if node.op == NMS), None):
            reached = walk.downstream(graph, outer.outputs)
            outputs = [tensor.name for tensor in graph.outputs if id(tensor) in reached]
            return detectors.of_model(nms, outputs, [case.expected for case in cases])
    return None


def _segment_ids(graph: gs.Graph, names: list[str], cases: Sequence[Case]) -> list[Arrays]:
    """For each case, the head of each element of these outputs.

    A graph that does not run, or gives other shapes, is for the check itself to report.
    """
    with suppress(CannotLoad, RunFailed):
        if names:
            session = segment_id_session(graph, names)
            return [
                {
                    name: collapsed(indices)
                    for name, indices in session(case.inputs).items()
                    if indices.shape == case.expected[name].shape
                }
                for case in cases
            ]
    return [{} for _ in cases]
