"""Replaces Sequence and Optional ops, which TensorRT lacks, with ops on the tensors they hold."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import (
    Context,
    Decline,
    Replacement,
    require_constant,
    rewriting,
    rule,
)

_MAX_ITEMS = 1024


@rule("OptionalHasElement")
def presence_of_an_optional(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return op.constant(_content(walk.optional(node, 0)) is not None)


@rule("OptionalGetElement")
def content_of_an_optional(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return _content(node.inputs[0])


def _content(optional: gs.Tensor | None) -> gs.Tensor | None:
    if optional is not None and (producer := walk.producer(optional, "Optional")):
        return walk.optional(producer, 0)
    if getattr(optional, "type", None) == "optional_type":
        raise Decline("whether the Optional holds a value depends on data")
    return optional


@rule("SequenceLength")
def length_of_a_sequence(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if split := walk.producer(node.inputs[0], "SplitToSequence"):
        return op.reshape(op.Sub(op.Shape(_cuts(split, op, context)), 1))
    return op.constant(len(_items(node.inputs[0], op, context)), np.int64)


@rule("SequenceAt")
def item_of_a_sequence(node: gs.Node, op: Formula, context: Context) -> Replacement:
    sequence, position = node.inputs
    if split := walk.producer(sequence, "SplitToSequence"):
        return _part(split, op.reshape(op.cast(position, np.int64), 1), op, context)
    items = _items(sequence, op, context)
    if (index := walk.scalar(position)) is not None:
        return items[index] if -len(items) <= index < len(items) else None
    shapes = {tuple(context.shape(item)) for item in items}
    if len(shapes) != 1 or None in shapes.pop():
        raise Decline("the sequence is indexed at run time, and its items may differ in shape")
    return op.Gather(op.stack(items, 0), op.reshape(position))


@rule("ConcatFromSequence")
def joined_sequence(node: gs.Node, op: Formula, context: Context) -> Replacement:
    axis, stacks = node.attrs["axis"], node.attrs.get("new_axis")
    stacked = _as_one_tensor(node.inputs[0], op, context)
    if stacked is None:
        items = _items(node.inputs[0], op, context)
        return op.stack(items, axis) if stacks else op.Concat(*items, axis=axis)
    if stacks:
        return op.moveaxis(stacked, 0, axis)
    count, *sizes = op.sizes(stacked)
    axis %= len(sizes)
    sizes[axis] = op.Mul(count, sizes[axis])
    return op.reshape(op.moveaxis(stacked, 0, axis), *sizes)


def _items(sequence: gs.Tensor, op: Formula, context: Context) -> list[gs.Tensor]:
    edits = []
    while producer := walk.producer(sequence, "Identity", "SequenceErase", "SequenceInsert"):
        edits.append(producer)
        sequence = producer.inputs[0]
    items = _first_items(sequence, op, context)
    for edit in reversed(edits):
        position = walk.optional(edit, 2 if edit.op == "SequenceInsert" else 1)
        index = None if position is None else require_constant(position, "position")[0]
        if edit.op == "SequenceInsert":
            items.insert(len(items) if index is None else index, edit.inputs[1])
        elif edit.op == "SequenceErase" and items:
            items.pop(-1 if index is None else index)
    return items


def _first_items(sequence: gs.Tensor, op: Formula, context: Context) -> list[gs.Tensor]:
    if producer := walk.producer(sequence, "SequenceConstruct", "SequenceEmpty"):
        return list(producer.inputs)
    if producer := walk.producer(sequence, "SplitToSequence"):
        context.shape(producer.inputs[0])
        cuts = _cuts(producer, op, context).shape
        if walk.is_static(cuts) and cuts[0] <= _MAX_ITEMS:
            return [_part(producer, op.shape(index), op, context) for index in range(cuts[0] - 1)]
    if producer := walk.producer(sequence, "SequenceMap"):
        which = [output is sequence for output in producer.outputs].index(True)
        columns = [
            _items(t, op, context)
            if getattr(t, "type", "") == "sequence_type"
            else itertools.repeat(t)
            for t in producer.inputs
        ]
        return [op.paste(producer.attrs["body"], row)[which] for row in zip(*columns, strict=False)]
    raise Decline(
        f"the sequence must have a fixed length of at most {_MAX_ITEMS}, not one that is longer "
        "or decided at run time"
    )


def _cuts(split: gs.Node, op: Formula, context: Context) -> gs.Tensor:
    """Return the offsets at which a SplitToSequence cuts its input, including 0 and the end."""
    given = walk.optional(split, 1)
    sizes = op.constant(1, np.int64) if given is None else op.cast(given, np.int64)
    if context.rank(sizes) == 1:
        (count,) = context.shape(sizes)
        if not isinstance(count, int):
            raise Decline("the number of split sizes is dynamic")
        # TensorRT does not support CumSum on shape tensors.
        parts = (op.slice(sizes, 0, index, index + 1) for index in range(count))
        return op.shape(*itertools.accumulate(parts, op.Add, initial=op.shape(0)))
    total = op.size(split.inputs[0], split.attrs.get("axis", 0))
    count = op.Div(op.Add(total, op.Sub(sizes, 1)), sizes)
    return op.Min(op.Mul(op.arange(op.Add(count, 1)), sizes), total)


def _part(split: gs.Node, index: gs.Tensor, op: Formula, context: Context) -> gs.Tensor:
    tensor, axis, sizes = split.inputs[0], split.attrs.get("axis", 0), walk.optional(split, 1)
    if sizes is None:
        return op.Gather(
            tensor, index if split.attrs.get("keepdims", 1) else op.reshape(index), axis=axis
        )
    cuts = _cuts(split, op, context)
    index = op.from_start(index, op.Sub(op.Shape(cuts), 1))
    if context.rank(sizes) == 1:
        return op.slice(tensor, axis, op.Gather(cuts, index), op.Gather(cuts, op.Add(index, 1)))
    size = op.cast(sizes, np.int64)
    return op.slice(tensor, axis, op.Mul(index, size), op.Mul(op.Add(index, 1), size))


def _as_one_tensor(sequence: gs.Tensor, op: Formula, context: Context) -> gs.Tensor | None:
    """Return a sequence as one stacked tensor, if it comes from `unbind` or is built by a Loop."""
    if (split := walk.producer(sequence, "SplitToSequence")) and walk.optional(split, 1) is None:
        tensor = split.inputs[0]
        axis = split.attrs.get("axis", 0) % context.rank(tensor)
        stacked = op.moveaxis(tensor, axis, 0)
        return op.Unsqueeze(stacked, [axis + 1]) if split.attrs.get("keepdims", 1) else stacked
    if (loop := walk.producer(sequence, "Loop")) is None:
        return None
    body, place = loop.attrs["body"], [t is sequence for t in loop.outputs].index(True)
    before, after = body.inputs[2 + place], body.outputs[1 + place]
    insert = walk.producer(after, "SequenceInsert")
    if insert is None or insert.inputs[0] is not before or walk.optional(insert, 2) is not None:
        raise Decline("the Loop does more to the list than append one item per iteration")
    if len(before.outputs) > 1 or after.outputs or len(sequence.outputs) > 1:
        raise Decline("the list that the Loop appends to is also read by other nodes")
    if _items(loop.inputs[2 + place], op, context):
        raise Decline("the list that the Loop appends to is not empty before the Loop")
    item = insert.inputs[1]
    stacked = gs.Variable(f"{sequence.name}/stacked", item.dtype, [None, *context.shape(item)])
    del loop.inputs[2 + place], loop.outputs[place], body.inputs[2 + place], body.outputs[1 + place]
    body.outputs.append(item)
    loop.outputs.append(stacked)
    return stacked


def _read_unbind_as_torch_means_it(graph: gs.Graph) -> None:
    """Normalize the SplitToSequence that torch exports for `unbind`, and infer the shapes again.

    torch writes a split size of 1 with `keepdims=0`. onnxruntime drops the axis, as intended, but
    ONNX's shape inference keeps it, so the inferred shapes may have one axis too many.
    """
    unbinds = [
        node
        for node in walk.nodes(graph)
        if node.op == "SplitToSequence"
        and not node.attrs.get("keepdims", 1)
        and walk.integers(walk.optional(node, 1)) == [1]
        and not node.inputs[1].shape
    ]
    for node in unbinds:
        del node.inputs[1]
    if unbinds:
        shapes.infer_anew(graph)


def resolve(graph: gs.Graph, context: Context) -> None:
    _read_unbind_as_torch_means_it(graph)
    rewriting(
        presence_of_an_optional,
        content_of_an_optional,
        length_of_a_sequence,
        item_of_a_sequence,
        joined_sequence,
    )(graph, context)
