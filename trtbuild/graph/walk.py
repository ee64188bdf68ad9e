"""Traverses, queries and sorts a graph, including the subgraphs (bodies) of If and Loop nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtbuild.data import Array


def bodies(node: gs.Node) -> list[gs.Graph]:
    return [value for value in node.attrs.values() if isinstance(value, gs.Graph)]


def branch(node: gs.Node, condition: object) -> gs.Graph:
    """Return the subgraph that an If node runs for this condition."""
    return node.attrs["then_branch" if condition else "else_branch"]


def graphs(graph: gs.Graph) -> Iterator[gs.Graph]:
    """Yield the graph, then every subgraph nested in it."""
    yield graph
    for node in graph.nodes:
        for body in bodies(node):
            yield from graphs(body)


def nodes(graph: gs.Graph) -> Iterator[gs.Node]:
    return (node for scope in graphs(graph) for node in scope.nodes)


def tensors(graph: gs.Graph) -> Iterator[gs.Tensor]:
    """Yield each named tensor of the graph and its subgraphs once."""
    seen: set[int] = set()
    for scope in graphs(graph):
        used = (tensor for node in scope.nodes for tensor in (*node.inputs, *node.outputs))
        for tensor in (*scope.inputs, *scope.outputs, *used):
            if tensor.name and id(tensor) not in seen:
                seen.add(id(tensor))
                yield tensor


def operands(node: gs.Node) -> list[gs.Tensor]:
    """Return a node's inputs, and every tensor that its subgraphs use."""
    mentioned = [tensor for body in bodies(node) for tensor in tensors(body)]
    return [tensor for tensor in (*node.inputs, *mentioned) if tensor.name]


def optional(node: gs.Node, index: int) -> gs.Tensor | None:
    """Return a node's optional input, or None if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def producer(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    """Return the node that produces a tensor, or None if there is none.

    If op types are given in `ops`, also return None for a node of any other type.
    """
    node = tensor.inputs[0] if tensor.inputs else None
    return node if node is not None and (not ops or node.op in ops) else None


def constant(tensor: gs.Tensor | None) -> Array | None:
    return tensor.values if isinstance(tensor, gs.Constant) else None


def scalar(tensor: gs.Tensor | None) -> Any:
    """Return the value of a constant that has one element, or None for any other tensor."""
    values = constant(tensor)
    return values.item() if values is not None and values.size == 1 else None


def integers(tensor: gs.Tensor | None) -> list[int] | None:
    """Return a constant such as `axes` as a flat list, or None if the tensor is not a constant."""
    values = constant(tensor)
    return None if values is None else values.ravel().tolist()


def axes(node: gs.Node) -> list[int] | None:
    """Return the axes of a reduction, which older opsets give as an attribute, not as an input."""
    return node.attrs.get("axes") or integers(optional(node, 1))


def is_static(sizes: Iterable[object] | None) -> bool:
    return sizes is not None and all(isinstance(size, int) for size in sizes)


def dtype_of(tensor: gs.Tensor) -> np.dtype[Any] | None:
    """Return a tensor's numpy dtype. graphsurgeon stores newer dtypes as ONNX enum values."""
    if not tensor.dtype and not isinstance(tensor.dtype, np.dtype):
        return None
    if isinstance(tensor.dtype, int):
        return onnx.helper.tensor_dtype_to_np_dtype(tensor.dtype)
    return np.dtype(tensor.dtype)


def is_dtype(tensor: gs.Tensor, *dtypes: Any) -> bool:
    found = dtype_of(tensor)  # numpy treats None as float64, so `==` alone would be wrong.
    return found is not None and any(found == dtype for dtype in dtypes)


def is_float(tensor: gs.Tensor) -> bool:
    return "float" in str(dtype_of(tensor))


def limits(tensor: gs.Tensor) -> tuple[Any, Any]:
    """Return the lowest and highest values of a tensor's dtype, which are infinite for floats."""
    if is_float(tensor):
        return -np.inf, np.inf
    if is_dtype(tensor, bool):
        return False, True
    info = np.iinfo(tensor.dtype)
    return info.min, info.max


def onnx_dtype(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def tidy(graph: gs.Graph) -> None:
    """Remove dead nodes, sort the rest topologically, and make every name unique.

    graphsurgeon's `cleanup` and `toposort` are recursive, and too slow on large graphs.
    """
    _sort_live_nodes(graph)
    _make_unique(nodes(graph), lambda node: node.op)
    _make_unique(tensors(graph), lambda _: "tensor")


def _sort_live_nodes(graph: gs.Graph) -> None:
    for node in graph.nodes:
        for body in bodies(node):
            _sort_live_nodes(body)
    ordered = in_order(graph)
    live = set(map(id, ordered))
    for node in graph.nodes:
        if id(node) not in live:
            for dead in (node, *(inner for body in bodies(node) for inner in nodes(body))):
                detach(dead)
    graph.nodes = ordered


def in_order(graph: gs.Graph) -> list[gs.Node]:
    """Return the nodes that the outputs depend on, in topological order. The graph is unchanged."""
    producers = {id(tensor): node for node in graph.nodes for tensor in node.outputs}

    def needed_by(reads: Iterable[gs.Tensor]) -> list[gs.Node]:
        return [producers[id(tensor)] for tensor in reads if id(tensor) in producers]

    live = {id(node) for node in _topological_order(needed_by(graph.outputs), needed_by)}
    return _topological_order([n for n in graph.nodes if id(n) in live], needed_by)


def downstream(graph: gs.Graph, starts: Iterable[gs.Tensor]) -> set[int]:
    """Return the ids of the `starts` tensors and of all tensors computed from them.

    The graph's nodes must be in topological order.
    """
    reached = set(map(id, starts))
    for node in graph.nodes:
        if not reached.isdisjoint(map(id, operands(node))):
            reached.update(map(id, node.outputs))
    return reached


def upstream(
    starts: Iterable[gs.Tensor], stop: Callable[[gs.Tensor], object] = lambda tensor: False
) -> Iterator[gs.Tensor]:
    """Yield the `starts` tensors and every tensor that they are computed from.

    If `stop(tensor)` is true, that tensor is yielded but its own inputs are not followed.
    """
    seen, pending = set(), list(starts)
    while pending:
        if id(tensor := pending.pop()) not in seen:
            seen.add(id(tensor))
            yield tensor
            if tensor.inputs and not stop(tensor):
                pending += operands(tensor.inputs[0])


def replace_output(old: gs.Tensor, new: gs.Tensor) -> None:
    """Make the node that produces `old` produce `new` instead."""
    outputs = old.inputs[0].outputs
    outputs[[tensor is old for tensor in outputs].index(True)] = new


def exposed(graph: gs.Graph) -> set[str]:
    """Return the names of the graph's outputs and of the tensors that its subgraphs read."""
    inside = (tensor for node in graph.nodes if bodies(node) for tensor in operands(node))
    return {tensor.name for tensor in (*graph.outputs, *inside)}


def detach(node: gs.Node) -> None:
    """Disconnect a node from its tensors, avoiding graphsurgeon's slow comparison of nodes."""
    for tensor in node.inputs:
        list.__setitem__(tensor.outputs, slice(None), [n for n in tensor.outputs if n is not node])
    list.clear(node.inputs)
    node.outputs.clear()


def _topological_order(roots: list[gs.Node], needed_by: Any) -> list[gs.Node]:
    ordered: list[gs.Node] = []
    seen: set[int] = set()
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            ordered.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            stack += [(need, False) for need in reversed(needed_by(operands(node)))]
    return ordered


def _make_unique(items: Iterable[Any], default: Any) -> None:
    """Rename unnamed and duplicate items. The first item with a given name keeps it."""
    items = list(items)
    taken, given = {item.name for item in items}, set()
    for number, item in enumerate(items):
        if not item.name or item.name in given:
            item.name = f"{item.name or default(item)}_{number}"
            while item.name in taken:
                item.name += "_"
            taken.add(item.name)
        given.add(item.name)


def pads(node: gs.Node) -> bool:
    """Return whether a convolution or pooling node pads its input."""
    return any(node.attrs.get("pads", ())) or node.attrs.get("auto_pad", "").startswith("SAME")
