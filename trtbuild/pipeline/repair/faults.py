"""Finds the smallest subgraph on which TensorRT fails, and chooses a workaround for it."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild.diagnosis.minimizing import Condition, fewest_sufficient, smallest_failing
from trtbuild.diagnosis.report import Blocker
from trtbuild.diagnosis.subgraphs import Subgraph, SubgraphExtractor
from trtbuild.errors import listed
from trtbuild.graph import cost
from trtbuild.graph.origins import Origins
from trtbuild.passes.repairs import FORMS
from trtbuild.pipeline.repair.trials import BuildTrials, OutOfTime, Trial, TrialResult
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.records.graph import Origin
from trtbuild.records.manifest import Repair

_SHARE_FOR_LOCATING = 2 / 3  # The rest of the search's time is kept for finding a workaround.


@dataclass(frozen=True)
class Fault:
    """A subgraph that TensorRT computes wrongly or cannot build, and a file that reproduces it."""

    piece: Subgraph
    symptom: str
    reproducer: Path

    @property
    def node(self) -> gs.Node:
        """Return the node to report: the subgraph's last matmul or conv, or else its last node."""
        nodes = self.piece.graph.nodes[::-1]
        return next(filter(cost.multiplies, nodes), nodes[0])

    def blocker(self, origins: Origins, fix: str) -> Blocker:
        ops = listed((each.op for each in self.piece.graph.nodes), 8)
        saved = f"{self.reproducer} ({ops}), with its inputs in {self.reproducer.stem}.npz"
        origin = origins.get(self.node.name, Origin())
        return Blocker(self.node.op, self.symptom, fix, origin, self.node.name, "", saved)


@dataclass(frozen=True)
class Workaround:
    forms: dict[str, RepairForm]
    """The form to give each node, by its name."""
    is_minimal: bool
    """False if time ran out before each of these nodes was shown to need its form."""


def locate(extractor: SubgraphExtractor, trials: BuildTrials) -> Subgraph | None:
    """Bisect the graph, and return the smallest subgraph found on which TensorRT still fails.

    Return None if the failure does not reproduce even on the whole graph.
    """
    wrong: list[Subgraph] = []
    now = time.monotonic()
    end = now + _SHARE_FOR_LOCATING * (trials.deadline - now)

    def first_wrong(subsets: Sequence[Sequence[gs.Node]]) -> int | None:
        if wrong and time.monotonic() > end:
            raise OutOfTime
        pieces = [extractor.extract(nodes) for nodes in subsets]
        if (index := trials.first(TrialResult.WRONG, list(map(Trial, pieces)))) is not None:
            wrong.append(pieces[index])
        return index

    nodes = list(extractor.graph.nodes)
    with suppress(OutOfTime):  # The smallest subgraph so far still narrows the fault down.
        if first_wrong([nodes]) is not None:
            smallest_failing(nodes, Condition(first_wrong, trials.at_once))
    return min(wrong, key=lambda piece: len(piece.graph.nodes), default=None)


def cheapest_workaround(
    piece: Subgraph, trials: BuildTrials, taken: Collection[str]
) -> Workaround | None:
    """Return the cheapest workaround that fixes the failing subgraph `piece`, if there is one.

    It is one of the `FORMS`, applied to as few nodes as there is time to find. The nodes in `taken`
    already have a workaround, and are skipped. Raise OutOfTime if not even a form is found in time.
    """
    right: list[dict[str, RepairForm]] = []

    def first_right(candidates: Sequence[dict[str, RepairForm]]) -> int | None:
        index = trials.first(TrialResult.RIGHT, [Trial(piece, forms) for forms in candidates])
        if index is not None:
            right.append(candidates[index])
        return index

    free = [node for node in piece.graph.nodes if node.name not in taken]
    everywhere = [{n.name: form for n in free if how.fits(n)} for form, how in FORMS.items()]
    if first_right([forms for forms in everywhere if forms]) is None:
        return None
    suffice = Condition[tuple[str, RepairForm]](
        lambda subsets: first_right([dict(each) for each in subsets]), trials.at_once
    )
    try:
        return Workaround(dict(fewest_sufficient(tuple(right[0].items()), suffice)), True)
    except OutOfTime:
        return Workaround(min(right, key=len), False)


def for_each_layer(
    found: Workaround, fault: Fault, graph: gs.Graph, origins: Origins
) -> list[Repair]:
    """Return a Repair for each node of a workaround, and for its copies in repeated layers."""

    def role(node: gs.Node) -> object:
        origin = origins.get(node.name, Origin())
        if not origin.module:
            return node.name
        neighbours = [[maker.op for maker in tensor.inputs] for tensor in node.inputs]
        return node.op, re.sub(r"\d+", "", origin.module), origin.line, str(neighbours)

    by_role = {role(node): form for node in graph.nodes if (form := found.forms.get(node.name))}
    return [
        Repair(
            node=node.name,
            form=form,
            op=node.op,
            origin=origins.get(node.name, Origin()),
            symptom=fault.symptom,
            reproducer=fault.reproducer.name,
            is_minimal=found.is_minimal,
        )
        for node in graph.nodes
        if (form := by_role.get(role(node))) and FORMS[form].fits(node)
    ]
