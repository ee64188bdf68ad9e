"""Finds the lookup tables, such as a word embedding, that each model input indexes.

torch and onnxruntime raise an error for an out-of-range id, but TensorRT silently returns zeros, so
trtbuild's `Engine` checks the ids against the table sizes. That check must never reject an input
that the original model accepts. A table is therefore ignored if the ids are clamped, hashed or
masked first, or if the lookup is inside an If.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.records.graph import Table, TensorSpec

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_REORDERING = ("Concat", "Expand", "Tile", "Transpose")
_LOOKUPS = ("Gather", "GatherElements")
# torch's exporter names a node after its torch op, and `embedding` rejects negative ids.
_TORCH_EMBEDDING = re.compile(r"node_embedding(_\d+)?")


@dataclass(frozen=True)
class _Ids:
    """A tensor that holds a model input's ids (such as token ids), or some columns of them."""

    tensor: gs.Tensor
    offset: int = 0
    """The constant that has been added to every id."""
    columns: tuple[int, int, int] | None = None
    has_the_inputs_axes: bool = True


def with_tables(graph: gs.Graph, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Return the input specs, each with the sizes of the embedding tables that it indexes."""
    tensors = {tensor.name: tensor for tensor in graph.inputs}
    sizes = {size for spec in inputs for size in spec.shape if isinstance(size, str)}
    unconditional = set(map(id, graph.nodes))
    return [
        spec.model_copy(update={"tables": _tables(tensors[spec.name], unconditional, sizes)})
        for spec in inputs
    ]


def _tables(start: gs.Tensor, nodes: Collection[int], sizes: Collection[str]) -> tuple[Table, ...]:
    found: list[Table] = []
    pending, seen = [_Ids(start)], set()
    while pending:
        ids = pending.pop()
        if (state := (id(ids.tensor), ids.offset, ids.columns)) in seen:
            continue
        seen.add(state)
        for node in ids.tensor.outputs:
            if id(node) not in nodes or node.domain:
                continue
            rows = _rows(node, ids.tensor)
            if isinstance(rows, int) or rows in sizes:
                wraps = not _TORCH_EMBEDDING.fullmatch(node.name)
                found.append(Table(rows=rows, offset=ids.offset, columns=ids.columns, wraps=wraps))
            pending += _passed_on(node, ids)
    return tuple(dict.fromkeys(found))


def _rows(node: gs.Node, index: gs.Tensor) -> int | str | None:
    """Return the number of rows in the table that a Gather-like node looks `index` up in.

    Return None if the node is not such a lookup.
    """
    if node.op not in (*_LOOKUPS, "GatherND") or node.inputs[1] is not index:
        return None
    if not (shape := node.inputs[0].shape):
        return None
    if node.op in _LOOKUPS:
        return shape[node.attrs.get("axis", 0)]
    indexes_one_axis = bool(index.shape) and index.shape[-1] == 1
    return shape[node.attrs.get("batch_dims", 0)] if indexes_one_axis else None


def _passed_on(node: gs.Node, ids: _Ids) -> Iterator[_Ids]:
    """Yield the outputs of `node` that hold the same lookup ids as its input `ids`.

    The ids may have been cast, reshaped, sliced, or shifted by a constant.
    """
    result, is_data = replace(ids, tensor=node.outputs[0]), node.inputs[0] is ids.tensor
    if node.op == "Cast" and walk.is_dtype(result.tensor, "int32", "int64"):
        yield result
    elif node.op == "Concat" or (node.op in (*_RESHAPING, *_REORDERING) and is_data):
        yield replace(result, has_the_inputs_axes=ids.has_the_inputs_axes and node.op == "Identity")
    elif node.op in ("Add", "Sub") and not walk.is_float(ids.tensor):
        number = walk.scalar(node.inputs[1 if is_data else 0])
        if number is not None and (is_data or node.op == "Add"):
            offset = ids.offset + (number if node.op == "Add" else -number)
            yield replace(result, offset=offset, has_the_inputs_axes=False)
    elif is_data and ids.has_the_inputs_axes and ids.tensor.shape:
        for tensor, (axis, start, stop) in _columns(node):
            columns = axis % len(ids.tensor.shape), start, stop
            yield _Ids(tensor, ids.offset, columns, has_the_inputs_axes=False)


def _columns(node: gs.Node) -> Iterator[tuple[gs.Tensor, tuple[int, int, int]]]:
    """Yield (output, (axis, start, end)) for each fixed slice that a Gather, Slice or Split takes.

    This tracks the columns of an input separately, because a recommender model looks up each column
    in a different embedding table.
    """
    axis, operands = node.attrs.get("axis", 0), [walk.integers(t) for t in node.inputs[1:]]
    if node.op == "Gather" and (index := walk.scalar(node.inputs[1])) is not None:
        yield node.outputs[0], (axis, index, index + 1 or 1 << 62)
    elif node.op == "Slice" and len(operands) >= 3 and operands[3:] in ([], [[1]]):
        starts, stops, axes = operands[:3]
        if starts and stops and axes and len(axes) == 1:
            yield node.outputs[0], (axes[0], starts[0], stops[0])
    elif node.op == "Split":
        start = 0
        for tensor in node.outputs:
            if not tensor.shape or not isinstance(size := tensor.shape[axis], int):
                return
            yield tensor, (axis, start, start + size)
            start += size
