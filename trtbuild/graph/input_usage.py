"""Guesses what a model input means, such as a mask or token ids, from the nodes that read it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.profiles.kinds import guessed
from trtbuild.records.graph import TensorSpec

_MOVING = frozenset("Cast Expand Flatten Identity Reshape Squeeze Tile Transpose Unsqueeze".split())
_SCALING = _MOVING | {"Concat", "Div", "Einsum", "MatMul", "Mul", "Slice"}
_MASKING = _MOVING | {"Add", "And", "Equal", "Mul", "Not", "Or", "Slice", "Sub", "Where"}
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_SIZES = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Tile", "TopK"), slice(1, 2)),
    "Loop": slice(2),
    "Resize": slice(2, 4),
}
"""For each op, the inputs whose values set the output's shape or the number of iterations."""
_SEQUENCE_LENGTHS = 4  # the index of the `sequence_lens` input of GRU, LSTM and RNN


def with_guessed_kinds(graph: gs.Graph, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Return the input specs, each with a `kind` guessed from the nodes that read the input."""
    tensors = {tensor.name: tensor for tensor in graph.inputs}
    return [_by_use(spec, tensors[spec.name], inputs) for spec in inputs]


def dependents(graph: gs.Graph, starts: Iterable[gs.Tensor]) -> set[int]:
    """Return the ids of these tensors and of every tensor computed from their values."""
    reached = set(map(id, starts))
    for node in walk.in_order(graph):
        reads_values = node.op not in ("Shape", "Size")
        if reads_values and not reached.isdisjoint(map(id, walk.operands(node))):
            reached.update(map(id, node.outputs))
    return reached


def unconstrained_inputs(graph: gs.Graph, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Return the model inputs that can be tested with values of any magnitude.

    These have no stated range or values, and no known role such as a mask, an index or a size.
    """
    tensors = {tensor.name: tensor for tensor in graph.inputs}
    unknown = (s for s in inputs if not (s.kind or s.range or s.fed_by) and s.values is None)
    return [s for s in unknown if not _is_an_index_or_a_size(graph, tensors[s.name])]


def _is_an_index_or_a_size(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    """Return whether the tensor is used as an index or a size, where a large value would fail."""
    for node, read in _uses(tensor, _MOVING):
        if node.op.startswith(("Gather", "Scatter")) and read is node.inputs[1]:
            return True
    reached = dependents(graph, [tensor])
    for node in graph.nodes:
        if any(id(each) in reached for each in node.inputs[_SIZES.get(node.op, slice(0))]):
            return True
        # Values are not tracked inside subgraphs, so assume that any Loop or Range there uses them.
        inner = (each.op for body in walk.bodies(node) for each in walk.nodes(body))
        if any(op in ("Loop", "Range") for op in inner) and id(node.outputs[0]) in reached:
            return True
    return False


def _by_use(spec: TensorSpec, tensor: gs.Tensor, inputs: Sequence[TensorSpec]) -> TensorSpec:
    if spec.kind == "mask" and spec.is_guessed and _is_added_to_scores(tensor):
        return guessed(spec, "bias", inputs)
    if spec.kind or spec.range or spec.values or "float" in spec.dtype:
        return spec
    if spec.dtype == "bool":
        return guessed(spec, "mask", inputs)
    uses = list(_uses(tensor, _MOVING))
    if rows := [size for node, read in uses if (size := _table_size(node, read))]:
        known = {"kind": "indices", "of": min(rows), "is_guessed": True}
        return spec.model_copy(update=known) if min(rows) > 2 else spec
    for node, read in uses:
        if node.op in ("GRU", "LSTM", "RNN") and read is walk.optional(node, _SEQUENCE_LENGTHS):
            return guessed(spec, "lengths", inputs)
        if node.op in _COMPARISONS and any(map(_counts_up, node.inputs)):
            return guessed(spec, "lengths", inputs)
    if any(node.op in ("Sin", "Cos") for node, _ in _uses(tensor, _SCALING)):
        return guessed(spec, "positions" if len(spec.shape) > 1 else "timesteps", inputs)
    if any(node.op == "Softmax" for node, _ in _uses(tensor, _MASKING)):
        return guessed(spec, "mask", inputs)
    return spec


def _uses(tensor: gs.Tensor, through: Collection[str]) -> Iterator[tuple[gs.Node, gs.Tensor]]:
    """Yield (node, the input that it reads) for each node that consumes `tensor`.

    If a consumer's op type is in `through`, such as Reshape, its own consumers are yielded too.
    """
    pending, seen = [tensor], set()
    while pending:
        for node in (read := pending.pop()).outputs:
            yield node, read
            if node.op in through and id(node) not in seen and not _is_a_shape(node, read):
                seen.add(id(node))
                pending += node.outputs


def _is_a_shape(node: gs.Node, read: gs.Tensor) -> bool:
    return node.op in (*_MOVING, "Slice") and read is not node.inputs[0]


def _table_size(node: gs.Node, index: gs.Tensor) -> int | None:
    table = walk.constant(node.inputs[0]) if node.op == "Gather" else None
    is_lookup = table is not None and index is node.inputs[1]
    return table.shape[node.attrs.get("axis", 0)] if table is not None and is_lookup else None


def _counts_up(tensor: gs.Tensor) -> bool:
    while node := walk.producer(tensor, *_MOVING):
        tensor = node.inputs[0]
    values = walk.integers(tensor) or []
    return bool(walk.producer(tensor, "Range")) or (len(values) > 1 and values[:3] == [0, 1, 2])


def _is_added_to_scores(mask: gs.Tensor) -> bool:
    sums = (node.outputs[0] for node, _ in _uses(mask, _MOVING | {"Slice"}) if node.op == "Add")
    return any(node.op == "Softmax" for each in sums for node, _ in _uses(each, _MOVING | {"Add"}))
