"""Finds the smallest subgraph on which TensorRT fails, and chooses a workaround for it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild.diagnosis.minimizing import fewest_sufficient, smallest_failing
from trtbuild.diagnosis.report import Blocker
from trtbuild.diagnosis.subgraphs import Subgraph, SubgraphExtractor
from trtbuild.errors import listed
from trtbuild.graph import cost
from trtbuild.graph.origins import Origins
from trtbuild.passes.repairs import FORMS
from trtbuild.pipeline.repair.trials import BuildTrials, OutOfTime, TrialResult
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.records.graph import Origin
from trtbuild.records.manifest import Repair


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
        return next((each for each in nodes if each.op in cost.MATMULS_AND_CONVS), nodes[0])

    def blocker(self, origins: Origins, fix: str) -> Blocker:
        ops = listed((each.op for each in self.piece.graph.nodes), 8)
        saved = f"{self.reproducer} ({ops}), with its inputs in {self.reproducer.stem}.npz"
        origin = origins.get(self.node.name, Origin())
        return Blocker(self.node.op, self.symptom, fix, origin, self.node.name, "", saved)


def locate(extractor: SubgraphExtractor, trials: BuildTrials) -> Subgraph | None:
    """Bisect the graph, and return the smallest subgraph found on which TensorRT still fails.

    Return None if the failure does not reproduce even on the whole graph.
    """
    wrong: list[Subgraph] = []

    def is_wrong(nodes: Sequence[gs.Node]) -> bool:
        piece = extractor.extract(nodes)
        if found := trials.run(piece) is TrialResult.WRONG:
            wrong.append(piece)
        return found

    nodes = list(extractor.graph.nodes)
    try:
        if is_wrong(nodes):
            smallest_failing(nodes, is_wrong)
    except OutOfTime:
        pass  # The smallest subgraph so far still narrows the fault down.
    return min(wrong, key=lambda piece: len(piece.graph.nodes), default=None)


def cheapest_forms(
    piece: Subgraph, trials: BuildTrials, taken: Collection[str]
) -> dict[str, RepairForm]:
    """Return the cheapest workaround that fixes the failing subgraph `piece`, by node name.

    It is one of the `FORMS`, applied to as few nodes as possible. The nodes in `taken`
    already have a workaround, and are skipped. The result is empty if nothing helps.
    """
    for form, how in FORMS.items():

        def suffices(names: Sequence[str], form: RepairForm = form) -> bool:
            return trials.run(piece, dict.fromkeys(names, form)) is TrialResult.RIGHT

        names = tuple(n.name for n in piece.graph.nodes if how.fits(n) and n.name not in taken)
        if names and suffices(names):
            return dict.fromkeys(fewest_sufficient(names, suffices), form)
    return {}


def for_each_layer(
    forms: dict[str, RepairForm], fault: Fault, graph: gs.Graph, origins: Origins
) -> list[Repair]:
    """Return a Repair for each node in `forms`, and for its copies in the model's repeated layers.

    `forms` maps node names to the workaround that fixed them.
    """

    def role(node: gs.Node) -> object:
        origin = origins.get(node.name, Origin())
        if not origin.module:
            return node.name
        neighbours = [[maker.op for maker in tensor.inputs] for tensor in node.inputs]
        return node.op, re.sub(r"\d+", "", origin.module), origin.line, str(neighbours)

    by_role = {role(node): forms[node.name] for node in graph.nodes if node.name in forms}
    return [
        Repair(
            node=node.name,
            form=form,
            op=node.op,
            origin=origins.get(node.name, Origin()),
            symptom=fault.symptom,
            reproducer=fault.reproducer.name,
        )
        for node in graph.nodes
        if (form := by_role.get(role(node))) and FORMS[form].fits(node)
    ]
