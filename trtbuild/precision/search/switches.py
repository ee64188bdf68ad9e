"""Builds one CPU session whose boolean inputs switch each node between fp32 and low precision."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.data import Arrays
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton

Run = Callable[[Arrays], Arrays]


class SwitchedSession:
    """Runs an fp32 graph with any subset of its nodes in low precision, all in one session.

    Each node is wrapped in an If that picks its fp32 or its low-precision version. This ignores
    what later passes do to several nodes together, so it is good for ranking nodes but not for the
    final accuracy check.
    """

    def __init__(
        self, graph: gs.Graph, names: Collection[str], lower: Callable[[gs.Graph], gs.Graph]
    ) -> None:
        """Make the nodes in `names` switchable.

        `lower` takes a graph of just those nodes, and returns a CPU emulation of it in low
        precision.
        """
        graph = skeleton.copy(emulated(graph))
        switched = [node for node in graph.nodes if node.name in names]
        lowered = lower(_disconnected(graph, switched))
        results = {tensor.name: tensor for tensor in lowered.outputs}
        places = {id(node): place for place, node in enumerate(lowered.nodes)}
        self._switches = {node.name: f"{node.name}/is_lowered" for node in switched}
        for node in switched:
            (exact := _detached(node, "exact")).name += "/exact"
            outputs = [tensor for tensor in node.outputs if tensor.name]
            rounded = [results[f"{tensor.name}/lowered"] for tensor in outputs]
            steps = {places[id(t.inputs[0])] for t in walk.upstream(rounded) if t.inputs}
            node.op, node.outputs = "If", outputs
            node.inputs = [gs.Variable(self._switches[node.name], np.dtype(bool), [])]
            node.attrs = {
                "then_branch": gs.Graph([lowered.nodes[i] for i in sorted(steps)], [], rounded),
                "else_branch": gs.Graph([exact], [], [t for t in exact.outputs if t.name]),
            }
            graph.inputs.append(node.inputs[0])
        self._session = Session(graph)

    def lowering(self, names: Collection[str]) -> Run:
        """Return a function that runs the graph with only the named nodes in low precision."""
        switches = {switch: np.array(name in names) for name, switch in self._switches.items()}
        return lambda inputs: self._session(inputs | switches)


def _disconnected(graph: gs.Graph, nodes: Sequence[gs.Node]) -> gs.Graph:
    """Return a graph of unconnected copies of `nodes`, each with its own graph inputs and outputs.

    The inputs keep the original tensors' names, so a copy that is moved into an If branch reads the
    right tensors from the outer graph.
    """
    copies = [_detached(node, "lowered") for node in nodes]
    inputs = {t.name: t for node in copies for t in node.inputs if isinstance(t, gs.Variable)}
    inputs.pop("", None)
    outputs = [tensor for node in copies for tensor in node.outputs if tensor.name]
    return skeleton.copy(gs.Graph(copies, list(inputs.values()), outputs, opset=graph.opset))


def _detached(node: gs.Node, suffix: str) -> gs.Node:
    """Return a copy of a node that shares no tensor with it, and whose outputs get a suffix."""
    outputs = [tensor.copy() for tensor in node.outputs]
    for tensor in outputs:
        tensor.name = tensor.name and f"{tensor.name}/{suffix}"
    return gs.Node(node.op, node.name, dict(node.attrs), [t.copy() for t in node.inputs], outputs)
