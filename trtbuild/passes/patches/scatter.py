"""Rewrites the scatter ops that TensorRT cannot run as ONNX defines them.

These are TensorScatter, scatters with a reduction, and scatters with more indices than the
scattered axis has positions. For a reduction, every index is compared with every position, and the
matching updates are reduced.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import (
    MAX_ELEMENTS,
    Context,
    Decline,
    Replacement,
    require_affordable,
    rewriting,
    rule,
)

_COMBINE = {"add": "Add", "mean": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCE = {"Add": "ReduceSum", "Mul": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}


@rule("ScatterElements")
def scatter_elements_as_a_reduction(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if (reduction := node.attrs.get("reduction", "none")) == "none":
        return None
    data, indices, updates = node.inputs
    shape, given = context.shape(data), context.shape(indices)
    context.rank(updates)
    axis, largest = node.attrs.get("axis", 0) % len(shape), context.largest(data)
    pairs = largest[axis] * context.largest(indices)[axis]
    slots = op.from_start(indices, op.size(data, axis))
    for other in range(len(shape)):
        if other != axis and (shape[other] is None or shape[other] != given[other]):
            slots = op.resized(slots, other, op.size(data, other), -1)
            updates = op.resized(updates, other, op.size(data, other))
    cost = math.prod(largest) // max(largest[axis], 1) * pairs
    row = _one_index_a_row(indices, axis, op) if cost > MAX_ELEMENTS else None
    if row is None or math.prod(context.largest(indices)) * largest[axis] != cost:
        require_affordable(cost)
        return _reduced(op, data, slots, updates, axis, reduction)
    data, updates = op.moveaxis(data, axis, 0), op.moveaxis(node.inputs[2], axis, 0)
    row = op.from_start(row, op.size(data, 0))
    return op.moveaxis(_by_rows(op, data, row, updates, reduction, pairs, cost), 0, axis)


@rule("ScatterElements")
def scatter_axis_extended(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Lengthen the data of a ScatterElements along its `axis`, and slice the result back.

    TensorRT rejects a node whose indices are longer than its data along that axis.
    """
    (data, indices, updates), axis = node.inputs, node.attrs.get("axis", 0)
    if node.attrs.get("reduction", "none") != "none":
        return None
    pairs = ((trace.shape(indices), trace.shape(data)) for trace in context.sizes.at_min_and_max())
    if not any(given and slots and given[axis] > slots[axis] for given, slots in pairs):
        return None
    axis %= context.rank(data)
    size = op.size(data, axis)
    places = op.arange(op.Max(op.size(data, axis), op.size(indices, axis)))
    longer = op.Gather(data, op.Min(places, op.Sub(size, 1)), axis=axis)
    (written,) = op.clone(node, longer, op.from_start(indices, size), updates)
    return op.slice(written, axis, 0, size)


@rule("ScatterND")
def scatter_nd_as_a_reduction(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if (reduction := node.attrs.get("reduction", "none")) == "none":
        return None
    data, indices, updates = node.inputs
    if not isinstance(depth := context.shape(indices)[-1], int):
        raise Decline("the last axis of the ScatterND's indices has a dynamic size")
    context.rank(data)
    largest, count = context.largest(data), math.prod(context.largest(indices)[:-1])
    sizes, items = op.sizes(data), op.product(op.sizes(indices)[:-1])
    row = op.Expand(op.constant(0, np.int64), items)
    for axis in range(depth):
        index = op.reshape(op.Gather(indices, axis, axis=-1), -1)
        row = op.Add(op.Mul(row, sizes[axis]), op.from_start(index, sizes[axis]))
    width = op.product(sizes[depth:])
    rows, updates = op.reshape(data, -1, width), op.reshape(updates, -1, width)
    pairs, cost = math.prod(largest[:depth]) * count, math.prod(largest) * count
    return op.Reshape(_by_rows(op, rows, row, updates, reduction, pairs, cost), op.Shape(data))


def _one_index_a_row(indices: gs.Tensor, axis: int, op: Formula) -> gs.Tensor | None:
    """Return the vector `index` if `indices` is `index[:, None].expand(...)`, otherwise None.

    Graph neural networks use this pattern to scatter whole rows.
    """
    expand = walk.producer(indices, "Expand")
    if expand is None or len(shape := list(expand.inputs[0].shape or ())) != len(indices.shape):
        return None
    if any(size != 1 for other, size in enumerate(shape) if other != axis):
        return None
    return op.Expand(op.reshape(expand.inputs[0], -1), op.size(indices, axis))


def _by_rows(
    op: Formula,
    data: gs.Tensor,
    row: gs.Tensor,
    updates: gs.Tensor,
    reduction: str,
    pairs: int,
    cost: int,
) -> gs.Tensor:
    """Scatter-reduce each row of `updates` into the row of `data` that `row` gives.

    If broadcasting would need too large a tensor, a float sum uses a one-hot matmul instead.
    """
    rank = len(data.shape)
    if cost <= MAX_ELEMENTS or _COMBINE[reduction] != "Add" or not walk.is_float(data):
        require_affordable(cost)
        column = op.Reshape(row, [-1, *[1] * (rank - 1)])
        return _reduced(op, data, column, updates, 0, reduction)
    require_affordable(pairs)
    slots = op.Unsqueeze(op.arange(op.size(data, 0)), [1])
    hits = op.cast(op.Equal(slots, row), walk.dtype_of(data))
    sums = op.MatMul(hits, op.Flatten(updates, axis=1))
    total = op.Add(op.Flatten(data, axis=1), sums)
    if reduction == "mean":
        total = op.Div(total, op.Add(op.ReduceSum(hits, [1]), 1))
    return op.Reshape(total, op.Shape(data))


def _reduced(
    op: Formula, data: gs.Tensor, slots: gs.Tensor, updates: gs.Tensor, axis: int, reduction: str
) -> gs.Tensor:
    """Compute a scatter with a reduction, such as scatter-add, without a Scatter op.

    Each update is broadcast along `axis`, masked out everywhere but at its index in `slots`, and
    then reduced into `data`.
    """
    dtype, combine = walk.dtype_of(data), _COMBINE[reduction]
    if walk.is_dtype(data, bool, "int8", "uint8", "int16", "uint16"):
        data, updates = op.cast(data, np.int32), op.cast(updates, np.int32)
    lowest, highest = walk.limits(data)
    blank = {"Add": 0, "Mul": 1, "Max": lowest, "Min": highest}[combine]
    hits = op.Equal(op.Unsqueeze(op.positions(data, axis), [-1]), op.Unsqueeze(slots, [axis]))
    laid_out = op.Where(hits, op.Unsqueeze(updates, [axis]), op.like(data, blank))
    total = op.node(combine, data, op.node(_REDUCE[combine], laid_out, axes=[axis + 1], keepdims=0))
    if reduction == "mean":
        count = op.Add(op.ReduceSum(op.cast(hits, walk.dtype_of(data)), [axis + 1], keepdims=0), 1)
        floored = total if walk.is_float(data) else op.Sub(total, op.Mod(total, count))
        total = op.Div(floored, count)
    return op.cast(total, dtype)


@rule("TensorScatter")
def cache_update_as_a_gather(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Rewrite TensorScatter as a gather, since TensorRT's version overwrites its input in place."""
    cache, update = node.inputs[:2]
    rank = context.rank(cache)
    axis = node.attrs.get("axis", -2) % rank
    offsets = op.positions(cache, axis)
    if (starts := walk.optional(node, 2)) is not None:
        offsets = op.Sub(offsets, op.along(starts, 0, rank))
    if node.attrs.get("mode") == "circular":
        offsets = op.Mod(offsets, op.size(cache, axis))
    sources = op.clamp(offsets, 0, op.Sub(op.size(update, axis), 1))
    written = op.GatherElements(update, op.Expand(sources, op.Shape(cache)), axis=axis)
    return op.Where(op.Equal(sources, offsets), written, cache)


@rule("GatherND", "ScatterND")
def index_tuples_as_int64(node: gs.Node, op: Formula, context: Context) -> Replacement:
    data, indices, *updates = node.inputs
    if not walk.is_dtype(indices, np.int32):
        return None
    return op.clone(node, data, op.cast(indices, np.int64), *updates)


patch = rewriting(
    scatter_elements_as_a_reduction,
    scatter_axis_extended,
    scatter_nd_as_a_reduction,
    cache_update_as_a_gather,
    index_tuples_as_int64,
)
