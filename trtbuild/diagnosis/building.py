"""Finds and explains every node that prevents TensorRT from building a graph."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild.diagnosis import causes
from trtbuild.diagnosis.bisection import Bisection, RejectedNode
from trtbuild.diagnosis.builder_options import check_options_and_machine
from trtbuild.diagnosis.report import Blocker
from trtbuild.diagnosis.subgraphs import SubgraphExtractor
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuilderError, BuildJob
from trtbuild.errors import listed
from trtbuild.graph import random_ops, walk
from trtbuild.graph.io import files
from trtbuild.graph.origins import Origins, describe, read_origins
from trtbuild.graph.sizes import shapes
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.graph import Origin
from trtbuild.targets.target import Target


@dataclass(frozen=True)
class Diagnosis:
    blockers: list[Blocker]
    is_complete: bool
    """False if the search stopped early, so that there may be more blockers."""
    noise: Sequence[str] = ()
    """Descriptions of the nodes that generate random numbers."""
    rejections: Sequence[RejectedNode] = ()
    graph: gs.Graph | None = None
    """The graph that the nodes of `rejections` belong to."""


def diagnose(
    job: BuildJob,
    failures: Sequence[BuilderError],
    target: Target,
    origins: Origins,
    keep_in: Path | None = None,
) -> Diagnosis:
    """Find and explain every node that TensorRT cannot build, given a failed build's errors.

    A minimal failing subgraph, if one is found, is saved in the folder `keep_in`.
    """
    profiles = None if job.parse_only else [each.dimensions for each in job.profiles]
    data = [spec.name for spec in job.inputs if spec.values is None]
    with tempfile.TemporaryDirectory(dir=job.plan.parent) as scratch:
        if not job.parse_only and failures[0].node is None:
            check_options_and_machine(job, failures[0], target, Path(scratch))
        shapes.infer(graph := files.load(job.onnx))
        search = Bisection(
            job, SubgraphExtractor(graph, job.inputs, profiles), Path(scratch), keep_in
        )
        rejections = search.run(failures)
    named = {rejected.node.name for rejected in rejections if rejected.node}
    blockers = [
        _blocker(rejected, target, origins, data)
        for rejected in rejections
        if not (served := _served_by_cast(rejected.node, origins)) or served.name not in named
    ]
    draws = [describe(node, origins) for node in random_ops.nodes(graph)]
    return Diagnosis(blockers, search.is_complete, draws, rejections, graph)


def parser_blockers(onnx: Path, target: Target, scratch: Path) -> Diagnosis:
    """Find the nodes that TensorRT's parser rejects in an ONNX file, without building a plan."""
    skeleton = files.read(onnx)
    inputs = tuple(map(shapes.spec_of, skeleton.to_graph().inputs))
    job = BuildJob(
        module=target.module,
        options=Builder(),
        onnx=onnx,
        plan=scratch / "unbuilt.plan",
        inputs=inputs,
        profiles=(),
        parse_only=True,
    )
    if not (failures := attempt(job, None).blockers):
        return Diagnosis([], is_complete=True)
    return diagnose(job, failures, target, read_origins(skeleton.model.graph))


def _served_by_cast(node: gs.Node | None, origins: Origins) -> gs.Node | None:
    """If `node` is a Cast that a pass added, return the neighbouring node that it converts for.

    That neighbour is on the side of the less common dtype. An added Cast is recognised by its name,
    which starts with that of the model's node that the pass replaced, as in `quantize/Cast_0`.
    """
    if node is None or node.op != "Cast":
        return None
    steps = node.name.split("/")
    if not any("/".join(steps[:count]) in origins for count in range(1, len(steps))):
        return None
    reader, writer = next(iter(node.outputs[0].outputs), None), walk.producer(node.inputs[0])
    is_common = walk.is_dtype(node.outputs[0], "float32", "int32")
    neighbours = (writer, reader) if is_common else (reader, writer)
    return next((each for each in neighbours if each and each.op != "Cast"), None)


def _blocker(rejected: RejectedNode, target: Target, origins: Origins, data: list[str]) -> Blocker:
    node, message = rejected.node, rejected.failure.message
    cause, fix = causes.advice(node, rejected.failure, target, data)
    if node and (served := _served_by_cast(node, origins)):
        node, (cause, fix) = served, causes.of_added_cast(node, served.op, target)
    subgraph = ""
    if rejected.subgraph and rejected.saved:
        ops = listed((each.op for each in rejected.subgraph.graph.nodes), 8)
        subgraph = f"{rejected.saved} ({ops}) is a minimal graph that fails in the same way"
    return Blocker(
        node.op if node else "the graph",
        cause,
        fix,
        origins.get(node.name, Origin()) if node else Origin(),
        node.name if node else "",
        causes.evidence(message),
        subgraph,
    )
