"""Rewrites masked assignment without NonZero, whose output shape depends on data.

`y[mask] = f(x[mask])` becomes `where(mask, f(x), y)`: `f` runs on every position, and the mask is
applied at the end. That is correct only if `f` treats each selected row independently.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

ELEMENTWISE = frozenset(
    """Abs Add And Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mod Mul Neg Not Or Pow Reciprocal
    Relu Round Sigmoid Sign Sin Softplus Sqrt Sub Tan Tanh Where Xor""".split()
)
# Exporters use these ops for `rows[..., i] = v`, building the indices from the row count.
_LAYOUT = frozenset(
    "ConstantOfShape Expand Range Reshape ScatterND Shape Squeeze Unsqueeze".split()
)
_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Gather", "GatherElements", "Split"), 0),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "Softmax", "TopK"), -1),
}
_ROWS_ARE_AN_OUTPUT = (
    "a graph output has one row for each position that a mask selects, so its shape depends on data"
)


@dataclass
class _Selection:
    """The part of a graph that computes `y[mask] = f(x[mask])` for one mask."""

    nonzeros: list[gs.Node]
    rows: set[int] = field(default_factory=set)
    """The ids of the tensors that have one entry for each selected row."""
    scatters: list[gs.Node] = field(default_factory=list)
    inner: list[gs.Tensor] = field(default_factory=list)


@rule("ScatterND")
def masked_fill_from_a_list(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Rewrite `y[mask] = values` as a Where, unless `values` is computed from some `x[mask]`."""
    data, indices, updates = node.inputs
    if (nonzero := _nonzero_of(indices)) is None or node.attrs.get("reduction", "none") != "none":
        return None
    mask, values = op.cast(nonzero.inputs[0], bool), _without_trim(updates)
    depth, rank = context.rank(mask), context.rank(data)
    row_rank = rank - depth
    if (flat := walk.producer(values, "Reshape")) and walk.producer(nonzero.inputs[0], "Expand"):
        # The dynamo exporter expands the mask over whole rows, and flattens the values.
        spread = walk.producer(flat.inputs[0], "Expand")
        axes = len(flat.inputs[0].shape or ()) - 1
        if spread and axes > 0 and not row_rank and _is_one_row(spread.inputs[0], axes):
            values, row_rank = flat.inputs[0], axes
    if (expand := walk.producer(values, "Expand")) and _is_one_row(expand.inputs[0], row_rank):
        values = expand.inputs[0]
    if _depends_on_a_selection(values):
        return None
    if _is_one_row(values, 0):
        values = op.reshape(values)
    elif not _is_one_row(values, row_rank):
        order = op.Sub(op.CumSum(op.reshape(op.cast(mask, np.int32), -1), np.int32(0)), 1)
        values = op.Gather(values, op.Reshape(op.Max(order, 0), op.Shape(mask)))
    return op.Where(op.along(mask, depth - 1, rank), values, data)


@rule("Expand")
def redundant_expand_of_selected_rows(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Stop an Expand from broadcasting `x[mask]` to `mask.sum()` rows, which it already has.

    torch's dynamo exporter adds this Expand to a masked assignment.
    """
    rows, shape = node.inputs
    joined = walk.producer(shape, "Concat")
    count, *others = joined.inputs if joined else [shape]
    if not walk.producer(count, "ReduceSum") or not rows.shape:
        return None
    adds_axes = list(shape.shape or ()) != [len(rows.shape)]
    if isinstance(rows.shape[0], int) or adds_axes or not _depends_on_a_selection(rows):
        return None
    return op.Expand(rows, op.Concat(np.ones(1, np.int64), *others, axis=0))


@rule("NonZero")
def selection_of_every_position(node: gs.Node, op: Formula, context: Context) -> Replacement:
    mask, selection = node.inputs[0], _follow(node, context)
    if not selection.scatters:
        return None
    context.rank(mask)
    sizes = op.sizes(mask)
    every = [op.Expand(op.positions(mask, axis), op.shape(*sizes)) for axis in range(len(sizes))]
    indices = op.stack([op.reshape(each, -1) for each in every], 0)
    # Unselected rows may hold invalid indices, so a selected row is used in their place.
    chosen = op.reshape(op.cast(mask, bool), -1)
    first = op.ArgMax(op.cast(op.Unsqueeze(chosen, [0]), np.float32), axis=1, keepdims=0)
    indices = op.Where(chosen, indices, op.Gather(indices, first, axis=1))
    for tensor in selection.inner:
        if tensor.shape is not None:
            tensor.shape = [size if isinstance(size, int) else None for size in tensor.shape]
    for scatter in selection.scatters:
        data, _, updates = scatter.inputs
        keep = op.along(op.cast(mask, bool), len(sizes) - 1, context.rank(data))
        op.replace(scatter.outputs[0], op.Where(keep, op.Reshape(updates, op.Shape(data)), data))
    for duplicate in selection.nonzeros[1:]:
        op.replace(duplicate.outputs[0], op.Identity(indices))
    return op.Identity(indices)


def _follow(nonzero: gs.Node, context: Context) -> _Selection:
    """Collect the nodes between the NonZero of `x[mask]` and the write to `y[mask]`.

    Raise `Decline` unless those nodes treat each selected row independently, and their result is
    written back with the same mask.
    """
    selection = _Selection([nonzero])
    mask = _source_of(nonzero.inputs[0])
    selection.nonzeros += [n for n in _nonzeros_of(mask) if n is not nonzero and n.outputs]
    shapes = {context.sizes.largest(n.inputs[0]) for n in selection.nonzeros}
    if len(shapes) > 1:
        raise Decline("the same mask selects from tensors of different shapes")
    reached = {id(n.outputs[0]) for n in selection.nonzeros}
    results = {id(t) for scope in walk.graphs(context.sizes.graph) for t in scope.outputs}
    for node in walk.nodes(context.sizes.graph):
        if not any(id(tensor) in reached for tensor in node.inputs):
            continue
        if node.op == "ScatterND" and _nonzero_of(node.inputs[1], selection.nonzeros):
            if node.attrs.get("reduction", "none") != "none":
                raise Decline("the assignment to `y[mask]` uses a reduction")
            if id(node.inputs[0]) in reached:
                raise Decline("in the assignment to `y[mask]`, `y` depends on `x[mask]`")
            if id(node.inputs[2]) not in selection.rows:
                raise Decline("the values assigned to `y[mask]` are not computed from `x[mask]`")
            selection.scatters.append(node)
            continue
        if any(id(tensor) in results for tensor in node.outputs):
            raise Decline(_ROWS_ARE_AN_OUTPUT)
        if not _keeps_rows_apart(node, selection, reached):
            raise Decline(
                f"{node.op} `{node.name}` mixes the rows of `x[mask]` or uses their count"
            )
        reached |= set(map(id, node.outputs))
        selection.inner += node.outputs
    if reached & results:
        raise Decline(_ROWS_ARE_AN_OUTPUT)
    return selection


def _keeps_rows_apart(node: gs.Node, selection: _Selection, reached: set[int]) -> bool:
    if node.op == "GatherND" and _nonzero_of(node.inputs[1], selection.nonzeros):
        selection.rows.add(id(node.outputs[0]))
        return id(node.inputs[0]) not in reached
    if node.op == "Shape":
        return True
    if not any(id(tensor) in selection.rows for tensor in node.inputs):
        # The node reads only the row count or the indices, which may set shapes but not values.
        if node.op in ("ConstantOfShape", "Expand") and walk.is_float(node.outputs[0]):
            selection.rows.add(id(node.outputs[0]))
            return True
        return not walk.is_float(node.outputs[0]) or _is_another_size(node.outputs[0])
    selection.rows |= set(map(id, node.outputs))
    if node.op in ELEMENTWISE:
        counts = (t for t in node.inputs if id(t) in reached and id(t) not in selection.rows)
        return all(map(_is_another_size, counts))
    if node.op in _LAYOUT:
        return True
    if node.op in ("MatMul", "Gemm"):
        return (
            id(node.inputs[1]) not in reached and not node.attrs.get("transA") and _rank(node) > 1
        )
    if node.op == "Slice" and _without_trim(node.outputs[0]) is node.inputs[0]:
        return True
    axes = _axes_of(node)
    if node.op == "Gather" and id(node.inputs[0]) not in reached:
        return node.attrs.get("axis", 0) == 0  # This is an embedding lookup, done row by row.
    return axes is not None and all(a > 0 or -_rank(node) < a < 0 for a in axes)


def _rank(node: gs.Node) -> int:
    return len(node.inputs[0].shape or ())


def _axes_of(node: gs.Node) -> list[int] | None:
    """Return the axes along which an op mixes or moves values, or None if they are unknown."""
    if node.op in _DEFAULT_AXIS:
        return [node.attrs.get("axis", _DEFAULT_AXIS[node.op])]
    if node.op == "CumSum" or node.op.startswith("Reduce"):
        return walk.axes(node) or None
    if node.op == "Slice":
        return walk.integers(walk.optional(node, 3))
    if node.op == "Pad" and len(node.inputs) < 4 and (pads := walk.integers(node.inputs[1])):
        return [place % (len(pads) // 2) for place, width in enumerate(pads) if width]
    if node.op == "Transpose" and node.attrs.get("perm", [1])[0] == 0:
        return []
    return None


def _is_another_size(tensor: gs.Tensor) -> bool:
    """Return whether a tensor depends only on constants and the sizes of axes after the first."""
    producer = walk.producer(tensor)
    if producer and producer.op == "Gather" and walk.producer(producer.inputs[0], "Shape"):
        return (walk.scalar(producer.inputs[1]) or 0) > 0
    if producer and producer.op in ELEMENTWISE:
        return all(map(_is_another_size, producer.inputs))
    return isinstance(tensor, gs.Constant)


def _nonzero_of(indices: gs.Tensor, among: list[gs.Node] | None = None) -> gs.Node | None:
    transpose = walk.producer(indices, "Transpose")
    nonzero = transpose and walk.producer(transpose.inputs[0], "NonZero")
    return nonzero if among is None or any(nonzero is each for each in among) else None


def _source_of(mask: gs.Tensor) -> gs.Tensor:
    producer = walk.producer(mask, "Expand", "Identity")
    return _source_of(producer.inputs[0]) if producer else mask


def _nonzeros_of(mask: gs.Tensor) -> Iterator[gs.Node]:
    for user in mask.outputs:
        if user.op == "NonZero":
            yield user
        elif user.op in ("Expand", "Identity") and user.inputs[0] is mask and user.outputs:
            yield from _nonzeros_of(user.outputs[0])


def _without_trim(values: gs.Tensor) -> gs.Tensor:
    """Return `v` if `values` is `v[:mask.sum()]`, and otherwise `values` itself.

    The TorchScript exporter adds that Slice to the right-hand side of `y[mask] = v`.
    """
    cut = walk.producer(values, "Slice")
    if cut is None or walk.scalar(cut.inputs[1]) != 0 or walk.scalar(walk.optional(cut, 3)) != 0:
        return values
    end = cut.inputs[2]
    while producer := walk.producer(end, "Gather", "Reshape", "Unsqueeze", "Shape"):
        end = producer.inputs[0]
    return cut.inputs[0] if _nonzero_of(end) else values


def _is_one_row(tensor: gs.Tensor, rank: int) -> bool:
    """Return whether every axis before the last `rank` axes has size 1."""
    shape = tensor.shape
    return shape is not None and all(size == 1 for size in shape[: max(len(shape) - rank, 0)])


def _depends_on_a_selection(tensor: gs.Tensor) -> bool:
    return any(walk.producer(each, "NonZero") for each in walk.upstream([tensor]))


def patch(graph: gs.Graph, context: Context) -> None:
    rewriting(redundant_expand_of_selected_rows)(graph, context)
    rewriting(masked_fill_from_a_list, selection_of_every_position)(graph, context)
