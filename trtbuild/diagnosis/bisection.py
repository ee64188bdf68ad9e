"""Finds every node that TensorRT rejects, though it stops at the first, or names none.

Each node that is found is cut out, and the rest is tried again.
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
from trtbuild.engine.worker.jobs import BuildJob, Complaint
from trtbuild.errors import TrtbuildError
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.records.manifest import PlanProfile

MOST_SECONDS = 100
_FEW_NODES = 16


@dataclass(frozen=True)
class RejectedNode:
    complaint: Complaint
    node: gs.Node | None
    piece: Subgraph | None = None
    """The smallest piece that fails in the same way, where TensorRT named no node."""
    saved: Path | None = None


class _Inconclusive(Exception):
    pass


@dataclass
class Bisection:
    job: BuildJob
    cutter: SubgraphExtractor
    scratch: Path
    keep_in: Path | None = None
    """Where to save a failing piece."""
    is_complete: bool = True
    _found: list[RejectedNode] = field(default_factory=list)
    _removed: list[gs.Node] = field(default_factory=list)
    _deadline: float = field(default_factory=lambda: time.monotonic() + MOST_SECONDS)

    def run(self, complaints: Sequence[Complaint]) -> list[RejectedNode]:
        """Starts from what TensorRT said of the whole graph."""
        try:
            while complaints:
                progress.step(f"looking for blockers ({len(self._found)} so far)")
                if not (self._take_named(complaints) or self._bisect(complaints[0])):
                    raise _Inconclusive
                complaints = self._try(self.cutter.graph.nodes)
        except _Inconclusive:
            self.is_complete = False
        return self._found or [RejectedNode(each, None) for each in complaints]

    def _take_named(self, complaints: Sequence[Complaint]) -> bool:
        tops = {
            inner.name: (inner, top)
            for top in self.cutter.graph.nodes
            for inner in (top, *(n for body in walk.bodies(top) for n in walk.nodes(body)))
        }
        named = {_name(each, tops): each for each in reversed(complaints)}
        for name in filter(named.__contains__, tops):
            self._found.append(RejectedNode(named[name], tops[name][0]))
            self._removed.append(tops[name][1])
        return bool(named.keys() - {None})

    def _bisect(self, complaint: Complaint) -> bool:
        """Shorten the graph from its end, then from its start, while it fails in the same way."""

        def fails(nodes: Sequence[gs.Node]) -> bool:
            return _gist(complaint) in map(_gist, self._try(nodes))

        nodes = list(self._piece(self.cutter.graph.nodes).graph.nodes)
        try:
            nodes = _failing_window(nodes, fails)
            nodes = nodes[: _fewest(len(nodes), lambda count: fails(nodes[:count]))]
            if len(needed := _ancestors(nodes)) < len(nodes) and fails(needed):
                nodes = needed
            nodes = nodes[-_fewest(len(nodes), lambda count: fails(nodes[-count:])) :]
        except _Inconclusive:
            self._found.append(RejectedNode(complaint, None))
            raise
        if nodes:
            piece = self._piece(nodes)
            self._found.append(RejectedNode(complaint, nodes[-1], piece, self._saved(piece)))
            self._removed.append(nodes[-1])
        return bool(nodes)

    def _piece(self, nodes: Sequence[gs.Node]) -> Subgraph:
        return self.cutter.piece(nodes, without=self._removed)

    def _try(self, nodes: Sequence[gs.Node]) -> Sequence[Complaint]:
        piece, seconds = self._piece(nodes), self._deadline - time.monotonic()
        if not piece.graph.outputs:
            return ()
        if seconds <= 0:
            raise _Inconclusive
        files.save(piece.graph, onnx := self.scratch / "piece.onnx")
        changes = {
            "onnx": onnx,
            "plan": self.scratch / "piece.plan",
            "inputs": piece.inputs,
            "profiles": tuple(
                PlanProfile(dimensions=each) for each in piece.profiles or () if each
            ),
            "parse_only": piece.profiles is None,
        }
        try:
            complaints = attempt(self.job.model_copy(update=changes), seconds).blockers
        except TrtbuildError as error:  # out of time, or a piece that is no valid model
            raise _Inconclusive from error
        if not complaints and piece.profiles is None and not self.job.parse_only:
            self.is_complete = False
        return complaints

    def _saved(self, piece: Subgraph) -> Path | None:
        if self.keep_in is None:
            return None
        self.keep_in.mkdir(parents=True, exist_ok=True)
        digest = of_value([str(node) for node in piece.graph.nodes])[:8]
        files.save(piece.graph, path := self.keep_in / f"{self.job.onnx.stem}-{digest}.onnx")
        return path


def _name(complaint: Complaint, names: Container[str]) -> str | None:
    """The node that a complaint is about. A fused layer's name, with several in it, tells none."""
    if complaint.node in names:
        return complaint.node
    patterns = r"I\w+Layer (\S+?):? |(\S+?)(?:_\d+)? has no runners|Error \((\S+): "
    mentioned = (word for match in re.findall(patterns, complaint.message) for word in match)
    return next((word for word in mentioned if word in names), None)


def _gist(complaint: Complaint) -> str:
    """What stays the same from one piece to another."""
    return re.sub(r"\{.*\}|\[.*?\]|\d+", "", complaint.message)[:100]


def _failing_window(
    nodes: list[gs.Node], fails: Callable[[Sequence[gs.Node]], bool]
) -> list[gs.Node]:
    """Halving first makes every later build a small one. The middle half spans the cut."""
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
    """The last node, and those that it needs."""
    needed: list[gs.Node] = []
    read: set[str] = set()
    for node in reversed(nodes):
        if not needed or any(tensor.name in read for tensor in node.outputs):
            needed.append(node)
            read |= {tensor.name for tensor in walk.operands(node)}
    return needed[::-1]
