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
from trtbuild.accuracy.output_facts import ONE_HEAD, Meaning, Reading
from trtbuild.accuracy.tensors import segments
from trtbuild.accuracy.tensors.quantities import Layout
from trtbuild.accuracy.ties.selection_ops import NMS
from trtbuild.data import Arrays
from trtbuild.data.arrays import collapsed
from trtbuild.data.edge_cases import GUESSES
from trtbuild.graph import walk


def interpreted(graph: gs.Graph, cases: Sequence[Case]) -> list[Case]:
    """The cases, each with a reading of its outputs. `graph` is the model before any lowering."""
    if any(case.reading for case in cases) or not any(case.expected for case in cases):
        return list(cases)
    return with_facts(Meaning(graph), cases)


def with_facts(model: Meaning, cases: Sequence[Case]) -> list[Case]:
    """The first cases that are read set the layouts, so that later ones are judged alike."""
    answered = [case for case in cases if case.expected]
    floats = [
        name
        for name, values in answered[0].expected.items()
        if values.dtype.kind not in "biu" or model.is_rounded(name)
    ]
    mixed = [name for name in floats if len(model.heads.get(name, ())) > 1]
    sources = _sources(model.graph, mixed, answered)
    for name in floats:
        if name not in model.layouts:
            model.layouts[name] = _layout(name, model.heads.get(name, []), answered, sources)
    model.detector = model.detector or _own_detector(model.graph, answered)
    facts = (
        Reading(model, case.point.kind, case.inputs, found)
        for case, found in zip(answered, sources, strict=True)
    )
    return [replace(case, reading=next(facts)) if case.expected else case for case in cases]


def _layout(
    name: str, heads: list[segments.Head], cases: Sequence[Case], sources: Sequence[Arrays]
) -> Layout:
    if len(heads) != 1 and not all(name in found for found in sources):
        heads, sources = [segments.Head()], [{} for _ in cases]
    answers = [
        (case.expected[name], found.get(name, ONE_HEAD))
        for case, found in zip(cases, sources, strict=True)
    ]
    usual = [answer for answer, case in zip(answers, cases, strict=True) if not case.is_edge_case]
    # On an input of a guessed scale, ordinary values may grow as large as mask values.
    unscaled = [case.expected[name] for case in cases if case.point.kind not in GUESSES]
    return Layout.of(heads, usual or answers, unscaled)


def _own_detector(graph: gs.Graph, cases: Sequence[Case]) -> Detector | None:
    """Exporters put the op in a branch of an If, which is why bodies count."""
    for outer in reversed(graph.nodes):
        inside = [node for body in walk.bodies(outer) for node in walk.nodes(body)]
        if nms := next((node for node in (outer, *inside) if node.op == NMS), None):
            reached = walk.downstream(graph, outer.outputs)
            outputs = [tensor.name for tensor in graph.outputs if id(tensor) in reached]
            return detectors.of_model(nms, outputs, [case.expected for case in cases])
    return None


def _sources(graph: gs.Graph, names: list[str], cases: Sequence[Case]) -> list[Arrays]:
    """For each case, the head of each element of these outputs.

    A graph that does not run, or gives other shapes, is for the check itself to report.
    """
    with suppress(CannotLoad, RunFailed):
        if names:
            session = segments.labelling(graph, names)
            return [
                {
                    name: collapsed(indices)
                    for name, indices in session(case.inputs).items()
                    if indices.shape == case.expected[name].shape
                }
                for case in cases
            ]
    return [{} for _ in cases]
