"""Counts, the arithmetic on them, and the ops that take one as a size."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.sizes import shapes
from trtbuild.passes.patches.fixed_lengths.values import Counted, Padded, Rule, Step, Value

# These keep their extremes where the count has its own.
_ON_COUNTS = frozenset(
    """Add Cast Clip Concat Div Equal Gather Identity Max Min Mul Neg ReduceMax ReduceMin ReduceProd
    ReduceSum Reshape Slice Split Squeeze Sub Transpose Unsqueeze Where""".split()
)


def computed(step: Step) -> list[Value] | None:
    """The results of a node that computes from nothing but counts and constants."""
    node, given = step.node, step.operands
    is_known = all(isinstance(each, Counted | gs.Constant | None) for each in given)
    takes_a_size = node.op in ("Reshape", "Slice", "Split") and any(
        isinstance(each, Counted) for each in given[1:]
    )
    if not is_known or node.op not in _ON_COUNTS or takes_a_size:
        return None
    empty, full = (
        shapes.evaluate(
            node,
            step.op.graph.opset,
            {
                old.name: getattr(new, end) if isinstance(new, Counted) else new.values
                for old, new in zip(node.inputs, given, strict=True)
                if new is not None
            },
        )
        for end in ("empty", "full")
    )
    if not empty or not full:
        return None
    pairs = zip(node.outputs, step.again(), strict=True)
    return [Counted(new, empty[old.name], full[old.name]) for old, new in pairs]


def _shape(step: Step) -> Value:
    data, op, attrs = step.operands[0], step.op, step.node.attrs
    if not isinstance(data, Padded):
        return step.again()[0]
    if not walk.is_static(data.tensor.shape):
        raise step.unsupported()
    full = np.array(data.tensor.shape, np.int64)
    empty = np.where(np.arange(data.rank) == data.axis, 0, full)
    if step.node.op == "Size":
        total = op.reshape(op.product(data.sizes(op)))
        return Counted(total, np.asarray(empty.prod()), np.asarray(full.prod()))
    part = slice(attrs.get("start", 0), attrs.get("end"))
    return Counted(op.shape(*data.sizes(op)[part]), empty[part], full[part])


def _spread(step: Step) -> Value | None:
    """ConstantOfShape and Expand."""
    last = len(step.operands) - 1
    data, shape, sizes = step.operands[0], step.operands[last], step.most(last)
    (result,) = step.again(**{f"at{last}": np.array(sizes, np.int64)})
    if isinstance(shape, Counted) and (place := shape.varying_place) is not None:
        return Padded(result, place - len(sizes) + len(result.shape), shape.at(step.op, place))
    if isinstance(data, Padded):
        return data.holding(result, data.axis - data.rank + len(result.shape))
    return result


def _range(step: Step) -> Value | None:
    if [walk.scalar(step.tensor(index)) for index in (0, 2)] != [0, 1]:
        return None
    (room,), count = step.most(1), step.op.reshape(step.tensor(1), 1)
    return Padded(step.op.like(count, np.arange(room)), 0, step.op.cast(count, np.int64))


def _reshape(step: Step) -> Value | None:
    data, op = step.operands[0], step.op
    if not isinstance(data, Padded) or not walk.is_static(old := data.tensor.shape):
        return None
    if step.node.op == "Flatten":
        (result,), axis = (
            step.again(),
            int(data.axis >= step.node.attrs.get("axis", 1) % (data.rank + 1)),
        )
    else:
        shape, sizes = step.operands[1], step.most(1)
        (result,) = step.again(at1=np.array(sizes, np.int64))
        place = shape.varying_place if isinstance(shape, Counted) else None
        if sizes[data.axis : data.axis + 1] == [0]:
            place = data.axis
        if place is None and -1 not in sizes:
            return result  # the model itself has filled it up
        axis = sizes.index(-1) if place is None else place
    if math.prod(result.shape[:axis]) != math.prod(old[: data.axis]):
        return None
    before, after = math.prod(old[data.axis + 1 :]), math.prod(result.shape[axis + 1 :])
    return Padded(result, axis, op.Div(op.Mul(data.count, before), after))


def _slice(step: Step) -> Value | None:
    data, op, starts, ends = step.operands[0], step.op, step.most(1), step.most(2)
    rank = len(step.tensor(0).shape)
    axes = [a % rank for a in (step.most(3) if step.tensor(3) else range(len(starts)))]
    is_counted = any(isinstance(each, Counted) for each in step.operands[1:3])
    if isinstance(data, Padded) and data.axis not in axes and not is_counted:
        return data.holding(step.again()[0])
    is_plain = len(axes) == 1 and (not step.tensor(4) or step.most(4) == [1])
    if not is_plain or min(*starts, *ends) < 0 or getattr(data, "axis", axes[0]) != axes[0]:
        return None
    room = step.room_of(0)[axes[0]]
    moves = [isinstance(each, Counted) for each in step.operands[1:3]]
    start, end = (
        step.tensor(i) if moves[i - 1] else op.shape(min(step.most(i)[0], room)) for i in (1, 2)
    )
    earliest = 0 if moves == [True, False] else starts[0]
    return _part(step, axes[0], start, end, min(ends[0], room) - earliest)


def split_by_counts(step: Step, axis: int) -> list[Value]:
    parts: list[Value] = []
    start, counts = step.op.shape(0), step.tensor(1)
    for place, room in enumerate(step.most(1)):
        end = step.op.Add(start, step.op.Gather(counts, [place]))
        parts.append(_part(step, axis, start, end, room))
        start = end
    return parts


def _part(step: Step, axis: int, start: gs.Tensor, end: gs.Tensor, room: int) -> Padded:
    op, data, tensor = step.op, step.operands[0], step.tensor(0)
    size = op.size(tensor, axis)
    places = op.Min(op.Add(np.arange(room), start), op.Sub(size, 1))
    count = op.Sub(op.Min(end, data.count if isinstance(data, Padded) else size), start)
    return Padded(op.Gather(tensor, places, axis=axis), axis, op.Max(count, 0))


def _pad(step: Step) -> Value | None:
    data, op, pads = step.operands[0], step.op, step.most(1)
    if not isinstance(data, Padded) or step.node.attrs.get("mode", "constant") != "constant":
        return None
    place, given = data.rank + data.axis, step.operands[1]
    if step.tensor(3) or getattr(given, "varying_place", None) not in (None, place):
        return None
    fill = op.reshape(step.tensor(2)) if step.tensor(2) else 0
    (result,) = step.again(at0=data.masked(op, fill), at1=np.array(pads, np.int64))
    added = op.Add(op.Gather(step.tensor(1), [place]), pads[data.axis])
    return Padded(result, data.axis, op.Add(data.count, added))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Shape", "Size"), _shape),
    **dict.fromkeys(("ConstantOfShape", "Expand"), _spread),
    **dict.fromkeys(("Flatten", "Reshape"), _reshape),
    "Range": _range,
    "Slice": _slice,
    "Pad": _pad,
}
