"""Speeds up ONNX export by decomposing each distinct op call once, and reusing the result.

Lowering means rewriting a traced program into the ops that have an ONNX translation. To do so,
torch's exporter runs the whole program three more times with symbolic sizes: to find mutations, to
decompose ops, and to promote types. But most calls in a deep model repeat those of its first layer.
So here each distinct call is decomposed once, by torch's own rules, and copied to every place that
makes the same call. The graph is the same as torch would produce.

torch's own lowering is used instead if the program has few repeated calls, or if a call cannot be
decomposed in isolation.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.exporting.shape_cache import caching_shapes
from trtbuild.frontends.torch.exporting.signatures import signature

FEWEST_REPEATS = 2
"""The average call must occur this often, since lowering a call by itself costs about twice as
much as lowering it with the whole program."""


class _NeedsWholeProgram(Exception):
    """Raised when a call cannot be decomposed in isolation, as when it mutates a shared tensor."""


def lowering_each_call_once() -> AbstractContextManager[Any]:
    """Return a patch that makes torch.onnx.export decompose repeated op calls only once."""
    lower_whole = private.lower_program

    def lower(program: Any, *, registry: Any) -> Any:
        if _is_worth_it(program):
            with private.export_config.patch(backed_size_oblivious=True):
                if graph := _decomposed(program.graph, registry):
                    return _finished(program, graph)
        return lower_whole(program, registry=registry)

    return mock.patch(private.LOWERING, lower)


def _is_worth_it(program: Any) -> bool:
    """Return whether decomposing each distinct call once would be both valid and faster.

    The program must have many repeated calls, and no subgraphs or data-dependent sizes.
    """
    nodes = program.graph.nodes
    values = private.tree_leaves([node.meta.get("val") for node in nodes])
    if (
        any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs)
        or any(node.op == "get_attr" or "unbacked_bindings" in node.meta for node in nodes)
        or any(type(each) is not private.FakeTensor for each in filter(torch.is_tensor, values))
        or any(each.layout != torch.strided for each in filter(torch.is_tensor, values))
    ):
        return False
    calls = [node for node in nodes if node.op == "call_function"]
    distinct = {_key(node, _values(node.all_input_nodes)) for node in calls}
    return len(calls) >= FEWEST_REPEATS * len(distinct)


def _decomposed(traced: fx.Graph, registry: Any) -> fx.Graph | None:
    """Return the decomposed graph, or None if torch must decompose the whole program."""
    table = private.decompositions(set(private.translated_ops(registry)))
    composites, table = private.split_decompositions(table)
    builder = _GraphBuilder(table)
    try:
        with _as_in_export(traced), private.overriding_composites(composites):
            for node in traced.nodes:
                builder.add(node)
    except Exception:  # If the model is at fault, torch's error says how.
        return None
    builder.graph.eliminate_dead_code()
    return builder.graph


@contextmanager
def _as_in_export(graph: fx.Graph) -> Iterator[None]:
    inputs = filter(torch.is_tensor, _values(graph.find_nodes(op="placeholder")))
    with (
        next(inputs).fake_mode,
        torch.no_grad(),
        private.ignoring_backends(),
        private.marked_as_exporting(),
        private.python_dispatcher(),
    ):
        yield


def _finished(program: Any, graph: fx.Graph) -> Any:
    """Replace the program's graph with the decomposed `graph`, and run torch's remaining passes.

    Those passes simplify sizes, promote types and remove assertions.
    """
    module = program.graph_module
    module.graph = graph
    with _as_in_export(graph):
        # The pass also updates an older kind of signature, which a program does not have.
        private.simplify_sizes(module, SimpleNamespace())
    with caching_shapes():
        private.promote_types(module)
    private.remove_assertions(module)
    for node in graph.nodes:
        node.meta.update(_origin(node))
    results = graph.output_node().args[0]
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, fx.Node):
            spec.arg.name = result.name
    return program


@dataclass(frozen=True)
class _Decomposition:
    """Holds the fx graph of simpler ops that replaces one op call. It has no in-place ops."""

    graph: fx.Graph
    steps: list[tuple[str, fx.Node | None]]
    """The name of each node that the call made, with the node unless it is dead code."""
    mutated: list[int]
    """The positions of the inputs that the original call writes to."""
    returns_a_view: bool

    @classmethod
    def of(cls, node: fx.Node, values: Sequence[Any], table: Any) -> _Decomposition:
        made: list[fx.Node] = []
        mutated: list[int] = []

        def call(*inputs: Any) -> Any:
            graph = get_proxy_mode().tracer.graph
            given, start = dict(zip(node.all_input_nodes, inputs, strict=True)), len(graph.nodes)
            args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
            result = node.target(*args, **kwargs)
            made.extend(list(graph.nodes)[start:])
            mutated.extend(i for i, each in enumerate(inputs) if _was_mutated(each))
            return result

        functional = private.functionalized(call, private.FunctionalTensorMode(export=True))
        # Repeated calls share their fake tensors, and a tracer tells its inputs apart by identity.
        inputs = [each.detach() if torch.is_tensor(each) else each for each in values]
        graph = make_fx(lambda *inputs: functional(*inputs), table)(*inputs).graph
        graph.eliminate_dead_code()
        results = _values(graph.output_node().all_input_nodes)
        if graph.find_nodes(op="get_attr") or free_unbacked_symbols(results):
            raise _NeedsWholeProgram
        is_view = any(
            private.is_alias_of(result, each)
            for result in filter(torch.is_tensor, results)
            for each in filter(torch.is_tensor, inputs)
        )
        live = set(graph.nodes)
        steps = [(_stem(each), each if each in live else None) for each in made]
        return cls(graph, steps, mutated, is_view)


class _GraphBuilder:
    """Builds the decomposed graph from the nodes of the traced one."""

    def __init__(self, table: Any) -> None:
        self.graph, self._table = fx.Graph(), table
        self._results: dict[fx.Node, Any] = {}
        self._decompositions: dict[Hashable, _Decomposition] = {}
        self._temporaries: set[fx.Node] = set()
        """The traced nodes whose result has new storage, and only one reader."""

    def add(self, node: fx.Node) -> None:
        if node.op != "call_function":
            self._results[node] = self.graph.node_copy(node, self._results.__getitem__)
        elif node.target is operator.getitem:
            self._results[node] = self._results[node.all_input_nodes[0]][node.args[1]]
        else:
            inputs = [self._results[each] for each in node.all_input_nodes]
            self._results[node] = self._inline(self._decompose(node, _values(inputs)), node, inputs)

    def _decompose(self, node: fx.Node, values: Sequence[Any]) -> _Decomposition:
        key = _key(node, values)
        if key not in self._decompositions:
            self._decompositions[key] = _Decomposition.of(node, values, self._table)
        found = self._decompositions[key]
        # Nothing else can see a write to a temporary, as in `relu_(conv(x))`.
        if not self._temporaries.issuperset(node.all_input_nodes[i] for i in found.mutated):
            raise _NeedsWholeProgram
        if len(node.users) == 1 and not found.returns_a_view:
            self._temporaries.add(node)
        return found

    def _inline(self, decomposition: _Decomposition, call: fx.Node, inputs: Sequence[Any]) -> Any:
        copies = dict(zip(decomposition.graph.find_nodes(op="placeholder"), inputs, strict=True))
        origin = _origin(call)

        def copy(node: fx.Node) -> Any:
            if node not in copies:
                args, kwargs = map_arg((node.args, node.kwargs), copy)
                made = self.graph.create_node(node.op, node.target, args, kwargs, _stem(node))
                made.meta, copies[node] = origin | {"val": node.meta.get("val")}, made
            return copies[node]

        for name, node in decomposition.steps:
            if node:
                copy(node)
            else:
                # torch numbers dead nodes too, and `keep` and `.ranges` files rely on its names.
                getattr(self.graph, private.NAMESPACE).create_name(name, None)
        return map_arg(decomposition.graph.output_node().args[0], copy)


def _origin(node: fx.Node) -> dict[str, Any]:
    """Return an fx node's metadata that says which module and source line it came from.

    A size computation that torch inserted has no line of its own, so it takes its first user's.
    """
    reader = min((each for each in node.users if each.op == "call_function"), default=None)
    if reader and private.ADDED_SIZE in (node.stack_trace or ""):
        return _origin(reader)
    return {key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta}


def _was_mutated(value: Any) -> bool:
    """Return whether an op has changed this functionalized tensor in place."""
    return torch.is_tensor(value) and (
        private.has_data_mutation(value.elem) or private.has_metadata_mutation(value.elem)
    )


def _key(node: fx.Node, values: Sequence[Any]) -> Hashable:
    """Return a key that is equal for calls which decompose in the same way."""
    inputs = node.all_input_nodes
    arguments = map_arg((node.args, node.kwargs), lambda each: {"input": inputs.index(each)})
    return node.target, signature(arguments), signature(values)


def _values(nodes: Sequence[Any]) -> list[Any]:
    """Return the fake tensors or sizes that these nodes compute."""
    return list(map_arg(list(nodes), lambda node: node.meta.get("val")))


def _stem(node: fx.Node) -> str:
    return re.sub(r"_\d+$", "", node.name)
