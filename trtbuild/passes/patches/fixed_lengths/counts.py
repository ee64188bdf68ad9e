"""Rewrites arithmetic on the lengths of padded tensors, and the ops that use one as a size."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Arrays
from trtbuild.graph import walk
from trtbuild.graph.sizes import shapes
from trtbuild.passes.patches.fixed_lengths.padded import (
    Counted,
    Padded,
    PaddedCall,
    PaddedRule,
    Value,
)

# These ops are taken to be monotonic in a count, so its min and max bound their results.
_ON_COUNTS = frozenset(
    """Add Cast Clip Concat Div Equal Gather Identity Max Min Mul Neg ReduceMax ReduceMin ReduceProd
    ReduceSum Reshape Slice Split Squeeze Sub Transpose Unsqueeze Where""".split()
)


def computed(call: PaddedCall) -> list[Value] | None:
    """Rewrite a node that does arithmetic on the unpadded lengths of padded tensors.

    Each result also records its value when those lengths are 0 and when they are at their maximum.
    Return None unless every input is such a length or a constant.
    """
    node, given = call.node, call.operands
    is_known = all(isinstance(each, Counted | gs.Constant | None) for each in given)
    takes_a_size = node.op in ("Reshape", "Slice", "Split") and any(
        isinstance(each, Counted) for each in given[1:]
    )
    if not is_known or node.op not in _ON_COUNTS or takes_a_size:
        return None

    def evaluate_at(end: str) -> Arrays:
        values = {
            old.name: getattr(new, end) if isinstance(new, Counted) else new.values
            for old, new in zip(node.inputs, given, strict=True)
            if new is not None
        }
        return shapes.evaluate(node, call.op.graph.opset, values)

    empty, full = evaluate_at("empty"), evaluate_at("full")
    if not empty or not full:
        return None
    pairs = zip(node.outputs, call.clone(), strict=True)
    return [Counted(new, empty[old.name], full[old.name]) for old, new in pairs]


def _shape(call: PaddedCall) -> Value:
    data, op, attrs = call.operands[0], call.op, call.node.attrs
    if not isinstance(data, Padded):
        return call.clone()[0]
    if not walk.is_static(data.tensor.shape):
        raise call.unsupported()
    full = np.array(data.tensor.shape, np.int64)
    empty = np.where(np.arange(data.rank) == data.axis, 0, full)
    if call.node.op == "Size":
        total = op.reshape(op.product(data.sizes(op)))
        return Counted(total, np.asarray(empty.prod()), np.asarray(full.prod()))
    part = slice(attrs.get("start", 0), attrs.get("end"))
    return Counted(op.shape(*data.sizes(op)[part]), empty[part], full[part])


def _broadcast(call: PaddedCall) -> Value | None:
    """Give a static shape to a ConstantOfShape or an Expand whose shape depends on data.

    The result is padded to the largest shape that it can have.
    """
    last = len(call.operands) - 1
    data, shape, sizes = call.operands[0], call.operands[last], call.max_values(last)
    (result,) = call.clone(**{f"at{last}": np.array(sizes, np.int64)})
    if isinstance(shape, Counted) and (position := shape.varying_index) is not None:
        return Padded(
            result, position - len(sizes) + len(result.shape), shape.at(call.op, position)
        )
    if isinstance(data, Padded):
        return data.with_tensor(result, data.axis - data.rank + len(result.shape))
    return result


def _range(call: PaddedCall) -> Value | None:
    if [walk.scalar(call.tensor(index)) for index in (0, 2)] != [0, 1]:
        return None
    (capacity,), count = call.max_values(1), call.op.reshape(call.tensor(1), 1)
    return Padded(call.op.like(count, np.arange(capacity)), 0, call.op.cast(count, np.int64))


def _reshape(call: PaddedCall) -> Value | None:
    data, op = call.operands[0], call.op
    if not isinstance(data, Padded) or not walk.is_static(old := data.tensor.shape):
        return None
    if call.node.op == "Flatten":
        (result,) = call.clone()
        axis = int(data.axis >= call.node.attrs.get("axis", 1) % (data.rank + 1))
    else:
        shape, sizes = call.operands[1], call.max_values(1)
        (result,) = call.clone(at1=np.array(sizes, np.int64))
        position = shape.varying_index if isinstance(shape, Counted) else None
        if sizes[data.axis : data.axis + 1] == [0]:
            position = data.axis
        if position is None and -1 not in sizes:
            return result  # The shape is static, so the model has already padded the tensor itself.
        axis = sizes.index(-1) if position is None else position
    if math.prod(result.shape[:axis]) != math.prod(old[: data.axis]):
        return None
    before, after = math.prod(old[data.axis + 1 :]), math.prod(result.shape[axis + 1 :])
    return Padded(result, axis, op.Div(op.Mul(data.count, before), after))


def _slice(call: PaddedCall) -> Value | None:
    data, op, starts, ends = call.operands[0], call.op, call.max_values(1), call.max_values(2)
    rank = len(call.tensor(0).shape)
    axes = [a % rank for a in (call.max_values(3) if call.tensor(3) else range(len(starts)))]
    moves = [isinstance(each, Counted) for each in call.operands[1:3]]
    if isinstance(data, Padded) and data.axis not in axes and not any(moves):
        return data.with_tensor(call.clone()[0])
    is_plain = len(axes) == 1 and (not call.tensor(4) or call.max_values(4) == [1])
    if not is_plain or min(*starts, *ends) < 0 or getattr(data, "axis", axes[0]) != axes[0]:
        return None
    capacity = call.max_shape(0)[axes[0]]
    start, end = (
        call.tensor(i) if moves[i - 1] else op.shape(min(call.max_values(i)[0], capacity))
        for i in (1, 2)
    )
    earliest = 0 if moves == [True, False] else starts[0]
    return _part(call, axes[0], start, end, min(ends[0], capacity) - earliest)


def split_by_counts(call: PaddedCall, axis: int) -> list[Value]:
    parts: list[Value] = []
    start, counts = call.op.shape(0), call.tensor(1)
    for position, capacity in enumerate(call.max_values(1)):
        end = call.op.Add(start, call.op.Gather(counts, [position]))
        parts.append(_part(call, axis, start, end, capacity))
        start = end
    return parts


def _part(call: PaddedCall, axis: int, start: gs.Tensor, end: gs.Tensor, capacity: int) -> Padded:
    op, data, tensor = call.op, call.operands[0], call.tensor(0)
    size = op.size(tensor, axis)
    positions = op.Min(op.Add(np.arange(capacity), start), op.Sub(size, 1))
    count = op.Sub(op.Min(end, data.count if isinstance(data, Padded) else size), start)
    return Padded(op.Gather(tensor, positions, axis=axis), axis, op.Max(count, 0))


def _pad(call: PaddedCall) -> Value | None:
    data, op, pads = call.operands[0], call.op, call.max_values(1)
    if not isinstance(data, Padded) or call.node.attrs.get("mode", "constant") != "constant":
        return None
    position, given = data.rank + data.axis, call.operands[1]
    if call.tensor(3) or getattr(given, "varying_index", None) not in (None, position):
        return None
    fill = op.reshape(call.tensor(2)) if call.tensor(2) else 0
    (result,) = call.clone(at0=data.masked(op, fill), at1=np.array(pads, np.int64))
    added = op.Add(op.Gather(call.tensor(1), [position]), pads[data.axis])
    return Padded(result, data.axis, op.Add(data.count, added))


RULES: dict[str, PaddedRule] = {
    **dict.fromkeys(("Shape", "Size"), _shape),
    **dict.fromkeys(("ConstantOfShape", "Expand"), _broadcast),
    **dict.fromkeys(("Flatten", "Reshape"), _reshape),
    "Range": _range,
    "Slice": _slice,
    "Pad": _pad,
}
