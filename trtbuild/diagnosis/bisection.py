"""Finds every node that TensorRT rejects, although TensorRT reports only the first, or none.

If the error names no node, the graph is bisected. Each node that is found is removed, and the rest
of the graph is built again.
"""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.cache.digests import of_value
from trtbuild.diagnosis.subgraphs import Subgraph, SubgraphExtractor
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuilderError, BuildJob
from trtbuild.errors import TrtbuildError
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.records.manifest import PlanProfile

MAX_SECONDS = 100
_FEW_NODES = 16


@dataclass(frozen=True)
class RejectedNode:
    failure: BuilderError
    node: gs.Node | None
    subgraph: Subgraph | None = None
    """The smallest subgraph that fails in the same way, if TensorRT's error named no node."""
    saved: Path | None = None


class _Inconclusive(Exception):
    """The search ran out of time, or could not narrow the failure down."""


@dataclass
class Bisection:
    job: BuildJob
    extractor: SubgraphExtractor
    scratch: Path
    keep_in: Path | None = None
    """The folder in which to save a failing subgraph."""
    is_complete: bool = True
    _found: list[RejectedNode] = field(default_factory=list)
    _removed: list[gs.Node] = field(default_factory=list)
    _deadline: float = field(default_factory=lambda: time.monotonic() + MAX_SECONDS)

    def run(self, failures: Sequence[BuilderError]) -> list[RejectedNode]:
        """Return every rejected node, starting from TensorRT's errors for the whole graph."""
        try:
            while failures:
                progress.step(f"looking for blockers ({len(self._found)} so far)")
                if not (self._take_named(failures) or self._bisect(failures[0])):
                    raise _Inconclusive
                failures = self._try(self.extractor.graph.nodes)
        except _Inconclusive:
            self.is_complete = False
        return self._found or [RejectedNode(each, None) for each in failures]

    def _take_named(self, failures: Sequence[BuilderError]) -> bool:
        tops = {
            inner.name: (inner, top)
            for top in self.extractor.graph.nodes
            for inner in (top, *(n for body in walk.bodies(top) for n in walk.nodes(body)))
        }
        named = {_name(each, tops): each for each in reversed(failures)}
        for name in filter(named.__contains__, tops):
            self._found.append(RejectedNode(named[name], tops[name][0]))
            self._removed.append(tops[name][1])
        return bool(named.keys() - {None})

    def _bisect(self, failure: BuilderError) -> bool:
        """Find the failing node by trimming both ends of the graph while the error persists."""

        def fails(nodes: Sequence[gs.Node]) -> bool:
            return _signature(failure) in map(_signature, self._try(nodes))

        nodes = list(self._subgraph(self.extractor.graph.nodes).graph.nodes)
        try:
            nodes = _failing_window(nodes, fails)
            nodes = nodes[: _fewest(len(nodes), lambda count: fails(nodes[:count]))]
            if len(needed := _ancestors(nodes)) < len(nodes) and fails(needed):
                nodes = needed
            nodes = nodes[-_fewest(len(nodes), lambda count: fails(nodes[-count:])) :]
        except _Inconclusive:
            self._found.append(RejectedNode(failure, None))
            raise
        if nodes:
            subgraph = self._subgraph(nodes)
            self._found.append(RejectedNode(failure, nodes[-1], subgraph, self._saved(subgraph)))
            self._removed.append(nodes[-1])
        return bool(nodes)

    def _subgraph(self, nodes: Sequence[gs.Node]) -> Subgraph:
        return self.extractor.extract(nodes, without=self._removed)

    def _try(self, nodes: Sequence[gs.Node]) -> Sequence[BuilderError]:
        subgraph, seconds = self._subgraph(nodes), self._deadline - time.monotonic()
        if not subgraph.graph.outputs:
            return ()
        if seconds <= 0:
            raise _Inconclusive
        files.save(subgraph.graph, onnx := self.scratch / "subgraph.onnx")
        changes = {
            "onnx": onnx,
            "plan": self.scratch / "subgraph.plan",
            "inputs": subgraph.inputs,
            "profiles": tuple(
                PlanProfile(dimensions=each) for each in subgraph.profiles or () if each
            ),
            "parse_only": subgraph.profiles is None,
        }
        try:
            failures = attempt(self.job.model_copy(update=changes), seconds).blockers
        except TrtbuildError as error:  # The build timed out, or the subgraph is invalid.
            raise _Inconclusive from error
        if not failures and subgraph.profiles is None and not self.job.parse_only:
            self.is_complete = False
        return failures

    def _saved(self, subgraph: Subgraph) -> Path | None:
        if self.keep_in is None:
            return None
        self.keep_in.mkdir(parents=True, exist_ok=True)
        digest = of_value([str(node) for node in subgraph.graph.nodes])[:8]
        files.save(subgraph.graph, path := self.keep_in / f"{self.job.onnx.stem}-{digest}.onnx")
        return path


def _name(failure: BuilderError, names: Container[str]) -> str | None:
    """Return the name of the node that a builder error is about, or None if that is unclear."""
    if failure.node in names:
        return failure.node
    patterns = r"I\w+Layer (\S+?):? |(\S+?)(?:_\d+)? has no runners|Error \((\S+): "
    mentioned = (word for match in re.findall(patterns, failure.message) for word in match)
    return next((word for word in mentioned if word in names), None)


def _signature(failure: BuilderError) -> str:
    """Return the error text without names and numbers, for comparing the errors of subgraphs."""
    return re.sub(r"\{.*\}|\[.*?\]|\d+", "", failure.message)[:100]


def _failing_window(
    nodes: list[gs.Node], fails: Callable[[Sequence[gs.Node]], bool]
) -> list[gs.Node]:
    """Keep halving the node list while one half still fails, so that later builds are small.

    The middle half is tried too, in case the failing nodes straddle the midpoint.
    """
    while len(nodes) > _FEW_NODES:
        half, quarter = len(nodes) // 2, len(nodes) // 4
        halves = nodes[:half], nodes[half:], nodes[quarter : quarter + half]
        if (failing := next(filter(fails, halves), None)) is None:
            break
        nodes = failing
    return nodes


def _fewest(most: int, suffices: Callable[[int], bool]) -> int:
    """Return the smallest count from 1 to `most` that suffices, by binary search."""
    return bisect_left(range(most), True, lo=1, key=suffices)


def _ancestors(nodes: list[gs.Node]) -> list[gs.Node]:
    """Return the last node of the list, and the nodes in the list that it depends on."""
    needed: list[gs.Node] = []
    read: set[str] = set()
    for node in reversed(nodes):
        if not needed or any(tensor.name in read for tensor in node.outputs):
            needed.append(node)
            read |= {tensor.name for tensor in walk.operands(node)}
    return needed[::-1]
