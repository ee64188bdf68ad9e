"""Replaces TensorRT plugin nodes with stand-ins that run on a CPU, to check the rest of a graph.

A plugin that `graph/known_plugins` defines is computed by that definition. For any other, the
stand-in mixes all of the node's input values into its outputs. The reference uses the same
stand-in, so an error before or after the plugin is caught. The plugin itself is not checked.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu import plugin_nms
from trtbuild.accuracy.cpu.fixed_random import element_count, first_elements
from trtbuild.accuracy.cpu.session import onnxruntime_ops
from trtbuild.errors import listed
from trtbuild.graph import input_usage, known_plugins, opset, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.io import skeleton
from trtbuild.graph.known_plugins import definition_of, nms
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes


def nodes(graph: gs.Graph) -> list[gs.Node]:
    """Return the plugin nodes that have no implementation in ONNX, onnxruntime or trtbuild."""
    return [node for node in _foreign_nodes(graph) if not known_plugins.is_defined(node)]


def defined_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Return the plugin nodes for which trtbuild has a definition in standard ops."""
    return [node for node in _foreign_nodes(graph) if known_plugins.is_defined(node)]


def _foreign_nodes(graph: gs.Graph) -> list[gs.Node]:
    local = {(each.name, each.domain or "") for each in graph.functions}
    named = ((node, (node.op, node.domain or "")) for node in walk.nodes(graph))
    return [node for node, key in named if key not in local and not _is_known(*key)]


def ops(graph: gs.Graph) -> Counter[str]:
    return Counter(node.op for node in nodes(graph))


def dependents(graph: gs.Graph, ignoring: Container[str] = ()) -> set[int]:
    """Return the ids of the tensors whose values come from a plugin not named in `ignoring`."""
    found = {id(node) for node in nodes(graph) if node.name not in ignoring}
    if not found:
        return found
    starts = [
        tensor
        for node in graph.nodes
        if id(node) in found
        or any(id(n) in found for b in walk.bodies(node) for n in walk.nodes(b))
        for tensor in node.outputs
    ]
    return input_usage.dependents(graph, starts)


def reached(graph: gs.Graph) -> set[str]:
    """Return the names of the outputs whose values come from a plugin."""
    found = dependents(graph)
    return {tensor.name for tensor in graph.outputs if id(tensor) in found}


def note(graph: gs.Graph) -> str:
    names = listed(ops(graph))
    return names and (
        f"{names} cannot run on a CPU, so the rest of the graph was checked around a stand-in"
    )


def with_stand_ins(graph: gs.Graph) -> gs.Graph:
    """Return a copy with every plugin node replaced, or `graph` itself if it has no plugins."""
    if not _foreign_nodes(graph):
        return graph
    graph = skeleton.copy(graph)
    shapes.infer(graph)
    if defined_nodes(graph):
        _apply_definitions(graph)
    plugins = set(map(id, nodes(graph)))
    for scope in list(walk.graphs(graph)):
        for node in [each for each in scope.nodes if id(each) in plugins]:
            _replace(node, Ops(scope, f"{node.name}/stand-in"), graph.inputs)
    walk.tidy(graph)
    return graph


def _apply_definitions(graph: gs.Graph) -> None:
    needed = [found.opset(n) for n in defined_nodes(graph) if (found := definition_of(n))]
    opset.raise_to(graph, max(needed), "running the plugin nodes on a CPU", ("model",))
    defined = set(map(id, defined_nodes(graph)))
    for scope, node in [(each, node) for each in walk.graphs(graph) for node in each.nodes]:
        if id(node) in defined and (definition := definition_of(node)):
            if node.op in nms.DEFINITIONS:
                build = partial(nms.detections, select=plugin_nms.select)
                definition = replace(definition, build=build)
            known_plugins.replace(node, Formula(scope, node.name), definition)
    walk.tidy(graph)
    shapes.infer(graph)


@cache
def _is_known(op: str, domain: str) -> bool:
    return onnx.defs.has(op, domain) or (op, domain) in onnxruntime_ops()


def _replace(node: gs.Node, op: Ops, graph_inputs: Sequence[gs.Tensor]) -> None:
    operands = [tensor for tensor in node.inputs if tensor.name] or [op.constant([1], np.float32)]
    for result in [tensor for tensor in node.outputs if tensor.name]:
        shape = _shape(result, operands, graph_inputs, op)
        count = element_count(shape, op)
        # Each operand gets a different weight, so that swapping two changes the result.
        terms = (op.Mul(_folded(t, count, op), 1 / (1 + i)) for i, t in enumerate(operands))
        values = op.Reshape(op.Sum(*terms), shape)
        dtype = walk.dtype_of(result) or walk.dtype_of(operands[0]) or np.dtype(np.float32)
        if "float" not in str(dtype):  # Zero and one are safe as counts and as indices.
            values = op.Greater(values, 0.0)
        op.replace(result, op.cast(values, dtype))


def _shape(
    result: gs.Tensor, operands: Sequence[gs.Tensor], graph_inputs: Sequence[gs.Tensor], op: Ops
) -> gs.Tensor:
    """Add nodes that compute a plugin output's shape from its declaration in the graph.

    A dimension that cannot be resolved is copied from the plugin's first input.
    """
    first = operands[0]
    if result.shape is None:
        return op.Shape(first)
    named = {
        size: (tensor, axis)
        for tensor in (*graph_inputs, *operands)
        for axis, size in enumerate(tensor.shape or ())
        if isinstance(size, str) and size
    }
    sizes: list[gs.Tensor | int] = []
    for axis, size in enumerate(result.shape):
        if isinstance(size, int) and size >= 0:
            sizes.append(size)
        elif size in named:
            sizes.append(op.size(*named[size]))
        else:
            sizes.append(op.size(first, axis) if axis < len(first.shape or ()) else 1)
    return op.shape(*sizes) if sizes else op.constant([], np.int64)


def _folded(tensor: gs.Tensor, count: gs.Tensor, op: Ops) -> gs.Tensor:
    """Add nodes that reduce a tensor to `count` floats, such that every element contributes."""
    # The extra element prevents a division by zero when a tensor is empty.
    flat = op.Reshape(op.cast(tensor, np.float32), [-1])
    flat, width = op.Concat(flat, op.constant([0], np.float32), axis=0), op.Add(count, [1])
    rows = op.Add(op.Div(op.Sub(op.Shape(flat), [1]), width), [1])
    total = op.Mul(rows, width)
    tiled = first_elements(op.Tile(flat, op.Add(op.Div(total, op.Shape(flat)), [1])), total, op)
    sums = op.ReduceSum(op.Reshape(tiled, op.Concat(rows, width, axis=0)), axes=[0], keepdims=0)
    return op.Div(first_elements(sums, count, op), op.Sqrt(op.cast(rows, np.float32)))
