"""Works out what a model's outputs hold, such as probabilities or boxes, to compare them well."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
from trtbuild.accuracy.detection import detectors, plugin_detectors
from trtbuild.accuracy.detection.detectors import Detector
from trtbuild.accuracy.output_facts import ONE_SEGMENT, CaseFacts, ModelFacts
from trtbuild.accuracy.tensors.quantities import QuantityLayout
from trtbuild.accuracy.tensors.segments import Segment, segment_id_session
from trtbuild.accuracy.ties.selection_ops import NMS
from trtbuild.data import Arrays
from trtbuild.data.arrays import collapsed
from trtbuild.data.edge_cases import SCALE_GUESSES
from trtbuild.graph import walk


def analyze_outputs(graph: gs.Graph, cases: Sequence[Case]) -> list[Case]:
    """Return the test cases with `facts` set: what the comparators need to know about each output.

    Pass the graph from before its conversion to lower precision.
    """
    if any(case.facts for case in cases) or not any(case.expected for case in cases):
        return list(cases)
    return with_facts(ModelFacts(graph), cases)


def with_facts(
    model: ModelFacts, cases: Sequence[Case], *, allows_noise: bool = True
) -> list[Case]:
    """Return the test cases with `facts` set: what the comparators need to know about each output.

    The first call also works out how each output splits into groups such as boxes and scores, and
    stores that in `model`. Later calls reuse it, so that all cases are compared alike.
    """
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
        CaseFacts(model, case.point.kind, case.inputs, found, allows_noise=allows_noise)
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
    unscaled = [case.expected[name] for case in cases if case.point.kind not in SCALE_GUESSES]
    return QuantityLayout.of(segments, usual or references, unscaled)


def _built_in_detector(graph: gs.Graph, cases: Sequence[Case]) -> Detector | None:
    """Describe the detection outputs of the graph's last NMS node, or return None.

    The node may be inside an If, or may be a plugin.
    """
    references = [case.expected for case in cases]
    found = [(outer, nms) for outer in graph.nodes if (nms := _nms_in(outer))]
    if not found:
        return plugin_detectors.of_graph(graph, references)
    after_first, after_last = (walk.downstream(graph, found[i][0].outputs) for i in (0, -1))
    outputs = [tensor.name for tensor in graph.outputs if id(tensor) in after_last]
    pooling = (node for node in graph.nodes if node.op in ("RoiAlign", "MaxRoiPool"))
    has_two_stages = any(id(node.outputs[0]) in after_first for node in pooling)
    return detectors.of_model(found[-1][1], outputs, references, has_two_stages=has_two_stages)


def _nms_in(outer: gs.Node) -> gs.Node | None:
    inside = (node for body in walk.bodies(outer) for node in walk.nodes(body))
    return next((node for node in (outer, *inside) if node.op == NMS), None)


def _segment_ids(graph: gs.Graph, names: list[str], cases: Sequence[Case]) -> list[Arrays]:
    """Return for each test case which segment each element of the named outputs comes from.

    A segment is one of the tensors that are joined to form an output. If the graph fails or gives a
    wrong shape, the output is left out here, and the accuracy check reports it later.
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
