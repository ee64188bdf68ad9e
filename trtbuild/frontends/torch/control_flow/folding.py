"""Turns the markers in an exported graph into Where, If and Loop nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.frontends.torch.control_flow.sites import Site
from trtbuild.frontends.torch.control_flow.tracing import markers
from trtbuild.graph import cost, random_ops, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.ops import Ops
from trtbuild.graph.origins import Origins, carried
from trtbuild.records.graph import Origin

_COSTLY = (*cost.MATMULS_AND_CONVS, "Einsum", "GRU", "If", "LSTM", "Loop", "RNN")
_MAY_FAIL = ("Gather", "Scatter", "Div", "Mod")


def fold(
    graph: gs.Graph, origins: Origins, sites: Sequence[Site], on_sizes: Iterable[int]
) -> dict[Site, str]:
    """Replace every marker, and return which op each site has become.

    `sites` has the site of each region. The regions `on_sizes` are branches that only sizes decide.
    """
    folding = _Folding(origins, sites, set(on_sizes))
    with carried(graph, origins):
        for end in _markers(graph, markers.TRIP_END):  # An inner loop ends before its outer one.
            folding.loop(graph, end)
        for scope in walk.graphs(graph):
            # A node outside a Loop that still reads a TripStart needs only its shape, or is dead.
            for start in _markers(scope, markers.TRIP_START):
                start.op, start.domain, start.attrs = "Identity", None, {}
        walk.tidy(graph)
        for scope in walk.graphs(graph):
            _join_merges(scope)
        walk.tidy(graph)
        folding.branches(graph)
        walk.tidy(graph)
    return folding.made


class _Folding:
    def __init__(self, origins: Origins, sites: Sequence[Site], on_sizes: set[int]) -> None:
        self._origins, self._sites, self._on_sizes = origins, sites, on_sizes
        self.made: dict[Site, str] = {}

    def loop(self, graph: gs.Graph, end: gs.Node) -> None:
        """Replace a TripEnd by a Loop, whose body is what is computed from the TripStarts.

        The other nodes of the trip are loop-invariant, and so stay outside the body.
        """
        count, width = walk.optional(end, 0), end.attrs["variables"]
        starts, ends, rows = _split(list(end.inputs)[1:], width, width)
        results, stacks = _split(list(end.outputs), width)
        used_rows = [
            (row, out) for row, out in zip(rows, stacks, strict=True) if _is_read(out, graph)
        ]
        varying = _varying(graph, end, starts)
        wanted = [slot for slot in range(width) if _is_read(results[slot], graph)]
        roots = [row for row, _ in used_rows] + ([] if count else [ends[1]])
        slots, nodes = _needed(graph, varying, roots, wanted, starts, ends)
        slots = [slot for slot in slots if slot > 1 or (slot == 0 and not count)]
        name = self._name(end, "Loop")
        own = [gs.Variable(f"{name}/trip", np.int64, []), gs.Variable(f"{name}/goes_on", bool, [])]
        copies = {id(starts[slot]): _like(starts[slot], name) for slot in slots}
        body = gs.Graph([], [*own, *copies.values()], name=f"{name}/body", opset=graph.opset)
        copies.setdefault(id(starts[0]), own[0])
        for node in nodes:
            body.nodes.append(self._copy(node, copies, name))
        goes_on = gs.Constant(f"{name}/true", np.array(True)) if count else ends[1]
        outputs = [goes_on, *(ends[slot] for slot in slots), *(row for row, _ in used_rows)]
        _set_outputs(body, [copies.get(id(each), each) for each in outputs])
        initial = [start.inputs[0].inputs[0] for start in starts]
        limits = [count, gs.Variable.empty()] if count else [gs.Variable.empty(), initial[1]]
        inputs = [*limits, *(initial[slot] for slot in slots)]
        produced = [*(results[slot] for slot in slots), *(out for _, out in used_rows)]
        walk.detach(end)
        end.op, end.name, end.domain, end.attrs = "Loop", name, None, {"body": body}
        end.inputs, end.outputs = inputs, produced

    def branches(self, scope: gs.Graph) -> None:
        """Replace the Merges in a graph and in its subgraphs, those of outer branches first."""
        while merges := _markers(scope, markers.MERGE):
            self._branch(scope, merges[-1])
        for node in scope.nodes:
            for body in walk.bodies(node):
                self.branches(body)

    def _branch(self, scope: gs.Graph, merge: gs.Node) -> None:
        """Replace a Merge by an If, or by selects if both sides are cheap."""
        (condition, *operands), results = merge.inputs, list(merge.outputs)
        sides = operands[::2], operands[1::2]
        owned = [
            _only_for(scope, merge, side, [condition, *other])
            for side, other in (sides, sides[::-1])
        ]
        is_on_sizes = merge.attrs["region"] in self._on_sizes
        needs_if = is_on_sizes or any(map(_is_worth_skipping, (*owned[0], *owned[1])))
        name = self._name(merge, "If" if needs_if else "Where")
        walk.detach(merge)
        if needs_if:
            bodies, keys = {}, ("then_branch", "else_branch")
            for key, nodes, outputs in zip(keys, owned, sides, strict=True):
                bodies[key] = gs.Graph(nodes, name=f"{name}/{key}", opset=scope.opset)
                _set_outputs(bodies[key], outputs)
            moved = set(map(id, (*owned[0], *owned[1])))
            scope.nodes = [node for node in scope.nodes if id(node) not in moved]
            scope.nodes.append(gs.Node("If", name, bodies, [condition], results))
        else:
            op = Formula(scope, name)
            for result, one, other in zip(results, *sides, strict=True):
                op.replace(result, op.select(condition, one, other))
        scope.nodes = walk.in_order(scope)

    def _name(self, marker: gs.Node, op: str) -> str:
        """Return a name for the node that replaces a marker, and record where it comes from."""
        site = self._sites[marker.attrs["region"]]
        name = f"{site.keyword}@{site.line}#{len(self._origins)}"
        module = self._origins.get(marker.name, Origin()).module
        self._origins[name] = Origin(module=module, line=site.place, is_converted=True)
        self.made[site] = min(op, self.made.get(site, op), key=["Loop", "If", "Where"].index)
        return name

    def _copy(self, node: gs.Node, copies: dict[int, gs.Tensor], loop: str) -> gs.Node:
        attrs = dict(node.attrs)
        for key, value in attrs.items():
            if isinstance(value, gs.Graph):
                copies |= {id(each): _like(each, loop) for each in value.inputs}
                nodes = [self._copy(each, copies, loop) for each in value.nodes]
                ends = (
                    [copies.get(id(t), t) for t in side] for side in (value.inputs, value.outputs)
                )
                attrs[key] = gs.Graph(nodes, *ends, name=value.name, opset=value.opset)
        copies |= {id(each): _like(each, loop) for each in node.outputs if each.name}
        inputs, outputs = ([copies.get(id(t), t) for t in ts] for ts in (node.inputs, node.outputs))
        name = f"{loop}/{node.name}"
        self._origins[name] = self._origins.get(node.name, Origin())
        return gs.Node(node.op, name, attrs, inputs, outputs, node.domain)


def _markers(scope: gs.Graph, op: str) -> list[gs.Node]:
    return [node for node in scope.nodes if node.domain == markers.DOMAIN and node.op == op]


def _split(items: list[Any], *lengths: int) -> list[list[Any]]:
    """Cut a list into pieces of these lengths, and the rest."""
    ends = np.cumsum([0, *lengths]).tolist()
    return [items[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]


def _is_read(tensor: gs.Tensor, graph: gs.Graph) -> bool:
    return bool(tensor.outputs) or any(tensor is each for each in graph.outputs)


def _varying(graph: gs.Graph, end: gs.Node, starts: Sequence[gs.Tensor]) -> set[int]:
    """Return the ids of the tensors that differ from trip to trip, including random ones."""
    places = {id(node): place for place, node in enumerate(graph.nodes)}
    trip = graph.nodes[places[id(starts[0].inputs[0])] : places[id(end)]]
    noise = [tensor for node in trip if random_ops.draws(node) for tensor in node.outputs]
    return walk.downstream(graph, [*starts, *noise])


def _needed(
    graph: gs.Graph,
    varying: set[int],
    roots: list[gs.Tensor],
    wanted: list[int],
    starts: Sequence[gs.Tensor],
    ends: Sequence[gs.Tensor],
) -> tuple[list[int], list[gs.Node]]:
    """Return the variables and the nodes of a trip that `roots` and the `wanted` variables need."""
    slot_of = {id(start): slot for slot, start in enumerate(starts)}

    def is_given(tensor: gs.Tensor) -> bool:
        return id(tensor) in slot_of or id(tensor) not in varying

    slots = set(wanted)
    while True:
        read = list(walk.upstream([*roots, *(ends[slot] for slot in slots)], is_given))
        if (found := {slot_of[id(each)] for each in read if id(each) in slot_of}) <= slots:
            break
        slots |= found
    inside = {id(each.inputs[0]) for each in read if each.inputs and not is_given(each)}
    return sorted(slots), [node for node in graph.nodes if id(node) in inside]


def _join_merges(scope: gs.Graph) -> None:
    """Make the Merges of each branch one node, whose inputs after the condition come in pairs."""
    first: dict[int, gs.Node] = {}
    for merge in _markers(scope, markers.MERGE):
        if (joined := first.setdefault(merge.attrs["region"], merge)) is not merge:
            (_, *pair), (result,) = merge.inputs, merge.outputs
            walk.detach(merge)
            joined.inputs.extend(pair)
            joined.outputs.append(result)


def _only_for(
    scope: gs.Graph, merge: gs.Node, side: Sequence[gs.Tensor], others: Sequence[gs.Tensor]
) -> list[gs.Node]:
    """Return the nodes whose results reach nothing but one `side` of a Merge's inputs."""
    for_side, elsewhere, found = set(map(id, side)), set(map(id, (*others, *scope.outputs))), []
    for node in reversed([each for each in scope.nodes if each is not merge]):
        results = set(map(id, node.outputs))
        is_owned = results & for_side and not results & elsewhere
        (for_side if is_owned else elsewhere).update(map(id, walk.operands(node)))
        if is_owned:
            found.append(node)
    return found[::-1]


def _is_worth_skipping(node: gs.Node) -> bool:
    """Return whether a node takes long, or may fail, when its side of a branch is not taken."""
    if node.op.startswith(_MAY_FAIL) and not walk.is_float(node.inputs[1]):
        return walk.constant(node.inputs[1]) is None
    return node.op in _COSTLY


def _like(tensor: gs.Tensor, loop: str) -> gs.Variable:
    return gs.Variable(f"{loop}/{tensor.name}", tensor.dtype, tensor.shape)


def _set_outputs(body: gs.Graph, tensors: Sequence[gs.Tensor]) -> None:
    """Give a subgraph its outputs. ONNX needs a separate node in the subgraph for each."""
    op = Ops(body, f"{body.name}/output")
    body.outputs = [op.Identity(each) for each in tensors]
