"""Finds every node that TensorRT rejects, although TensorRT reports only the first, or none.

If the error names no node, the graph is bisected. Each node that is found is removed, and the rest
of the graph is built again.
"""

from __future__ import annotations

import re
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.diagnosis.minimizing import Condition, smallest_failing
from trtbuild.diagnosis.subgraphs import Subgraph, SubgraphExtractor, save_reproducer
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuilderError, BuildJob
from trtbuild.errors import TrtbuildError
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.records.manifest import PlanProfile

MAX_SECONDS = 300


@dataclass(frozen=True)
class RejectedNode:
    failure: BuilderError
    node: gs.Node | None
    subgraph: Subgraph | None = None
    """The smallest subgraph that fails in the same way, if TensorRT's error named no node."""
    saved: Path | None = None


class _Inconclusive(Exception):
    """Raised when the search for a failing node runs out of time, or cannot isolate one."""


@dataclass
class Bisection:
    """Builds subgraphs of a failed graph, to find the nodes that TensorRT rejects."""

    job: BuildJob
    extractor: SubgraphExtractor
    scratch: Path
    keep_in: Path | None = None
    """The folder in which to save a failing subgraph."""
    is_complete: bool = True
    """False if some nodes could not be tried, so that more of them may be rejected."""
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
        """Record and remove the nodes that the errors name. Return whether there were any."""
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
        """Find and record the node that causes `failure`. Return whether one was found.

        Nodes are trimmed from both ends of the graph for as long as the build gives the same error.
        """

        def fails(nodes: Sequence[gs.Node]) -> bool:
            return _signature(failure) in map(_signature, self._try(nodes))

        nodes = list(self._subgraph(self.extractor.graph.nodes).graph.nodes)
        try:
            nodes = smallest_failing(nodes, Condition.serial(fails))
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
        return save_reproducer(subgraph, self.keep_in, self.job.onnx.stem)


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
