"""The ops that move a padded tensor's values, or compute with each row on its own."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.passes.patches.fixed_lengths.sizes import split_by_counts
from trtbuild.passes.patches.fixed_lengths.values import Padded, Rule, Step, Value, compacted
from trtbuild.passes.patches.masking import ELEMENTWISE

_BY_ROW = """AveragePool BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool MatMul MaxPool
    Resize""".split()
_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Split"), 0),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "Softmax"), -1),
}


def _aligned(step: Step) -> Value | None:
    """Operands whose padded axes line up, as they do in a broadcast."""
    padded = [each for each in step.operands if isinstance(each, Padded)]
    if not padded:
        return step.again()[0]
    if len({each.axis - each.rank for each in padded}) > 1:
        return None
    least = min(padded, key=lambda each: each.room)
    cut = {
        f"at{index}": step.op.slice(each.tensor, each.axis, 0, least.room)
        for index, each in enumerate(step.operands)
        if isinstance(each, Padded) and each.room > least.room
    }
    (result,) = step.again(**cut)
    return least.holding(result, least.axis - least.rank + len(result.shape))


def _by_row(step: Step) -> Value | None:
    data, *others = step.operands
    mixes_rows = step.node.attrs.get("transA") or any(isinstance(each, Padded) for each in others)
    if not isinstance(data, Padded) or data.axis or data.rank < 2 or mixes_rows:
        return None
    (result,) = step.again()
    return data.holding(result) if result.shape[0] == data.room else None


def along_another_axis(step: Step) -> list[Value] | None:
    data, node = step.operands[0], step.node
    if not isinstance(data, Padded):
        return None
    axis = node.attrs.get("axis", _DEFAULT_AXIS.get(node.op, -1)) % data.rank
    if axis == data.axis or (node.op == "LayerNormalization" and axis < data.axis):
        return None
    is_dropped = node.attrs.get("keepdims") == 0 and axis < data.axis
    return [data.holding(each, data.axis - is_dropped) for each in step.again()]


def _split(step: Step) -> list[Value] | None:
    if isinstance(step.tensor(1), gs.Variable):
        axis = step.node.attrs.get("axis", 0) % len(step.tensor(0).shape)
        return (
            split_by_counts(step, axis) if getattr(step.operands[0], "axis", None) == axis else None
        )
    return along_another_axis(step)


def _axes(step: Step) -> list[int] | None:
    return step.node.attrs.get("axes") or (step.most(1) if step.tensor(1) else None)


def _rearranged(step: Step) -> Value | None:
    data, node = step.operands[0], step.node
    if not isinstance(data, Padded):
        return None
    (result,), axes = step.again(), _axes(step)
    if node.op == "Transpose":
        order = list(node.attrs.get("perm", range(data.rank)[::-1]))
        return data.holding(result, order.index(data.axis))
    if axes is None:
        return None
    if node.op == "Unsqueeze":
        rank = len(result.shape)
        return data.holding(result, int(np.delete(np.arange(rank), axes)[data.axis]))
    kept = np.delete(np.arange(data.rank), axes).tolist()
    return data.holding(result, kept.index(data.axis)) if data.axis in kept else result


def _reduced(step: Step) -> Value | None:
    data, node = step.operands[0], step.node
    if not isinstance(data, Padded):
        return None
    axes = [axis % data.rank for axis in _axes(step) or range(data.rank)]
    if data.axis not in axes:
        dropped = sum(axis < data.axis for axis in axes) * (node.attrs.get("keepdims") == 0)
        return data.holding(step.again()[0], data.axis - dropped)
    lowest, highest = walk.limits(data.tensor)
    neutral = {"ReduceMax": lowest, "ReduceMin": highest, "ReduceSum": 0}.get(node.op)
    return None if neutral is None else step.again(at0=data.masked(step.op, neutral))[0]


def _concat(step: Step) -> Value | None:
    padded, op = [each for each in step.operands if isinstance(each, Padded)], step.op
    if not padded or (axis := step.node.attrs["axis"] % padded[0].rank) != padded[0].axis:
        return _aligned(step)
    if any(each.axis != axis for each in padded):
        return None
    are_real = [
        op.reshape(each.is_real(op), -1)
        if isinstance(each, Padded)
        else np.ones(step.room_of(index)[axis], bool)
        for index, each in enumerate(step.operands)
    ]
    order = compacted(op, op.Concat(*are_real, axis=0))
    return order.holding(op.Gather(step.again()[0], order.tensor, axis=axis), axis)


def _gather(step: Step) -> Value | None:
    (data, indices), node, op = step.operands, step.node, step.op
    rank, depth = (len(each.shape) for each in step.tensors)
    axis = node.attrs.get("axis", 0) % rank
    if node.op == "GatherND":
        read = step.tensor(1).shape[-1]
        fits = not node.attrs.get("batch_dims") and getattr(data, "axis", 0) < read
        if not isinstance(indices, Padded) or not fits:
            return None
        return indices.holding(step.again(at1=indices.masked(op, 0))[0])
    chosen = indices.masked(op, 0) if isinstance(indices, Padded) else step.tensor(1)
    if isinstance(data, Padded) and data.axis == axis:
        chosen = op.from_start(chosen, op.reshape(data.count))
    (result,) = step.again(at1=chosen)
    is_elementwise = node.op == "GatherElements"
    if not isinstance(data, Padded) or data.axis == axis:
        start = 0 if is_elementwise else axis
        return (
            indices.holding(result, start + indices.axis) if isinstance(indices, Padded) else result
        )
    if is_elementwise:
        return data.holding(result)
    shift = (depth - 1) * (axis < data.axis)
    return None if isinstance(indices, Padded) else data.holding(result, data.axis + shift)


def _scatter(step: Step) -> Value | None:
    """The padding is written to a spare row, which is then cut off."""
    data, indices, _ = step.operands
    op, axis = step.op, step.node.attrs.get("axis", 0) % len(step.tensor(0).shape)
    if not isinstance(indices, Padded):
        (result,) = step.again()
        return data.holding(result) if isinstance(data, Padded) else result
    if step.node.op == "ScatterND" and step.tensor(1).shape[-1] != 1:
        return None
    size = op.size(step.tensor(0), axis)
    longer = op.pad(step.tensor(0), {axis: (0, 1)})
    result = op.slice(step.again(at0=longer, at1=indices.masked(op, size))[0], axis, 0, size)
    return data.holding(result) if isinstance(data, Padded) else result


def _roi_align(step: Step) -> Value | None:
    features, boxes, images = step.operands
    if isinstance(features, Padded) or not (
        isinstance(boxes, Padded) and isinstance(images, Padded)
    ):
        return None
    return boxes.holding(step.again(at1=boxes.masked(step.op, 0), at2=images.masked(step.op, 0))[0])


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _aligned),
    **dict.fromkeys(_BY_ROW, _by_row),
    **dict.fromkeys(_DEFAULT_AXIS, along_another_axis),
    **dict.fromkeys(("Squeeze", "Transpose", "Unsqueeze"), _rearranged),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduced),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gather),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    "Concat": _concat,
    "RoiAlign": _roi_align,
    "Split": _split,
}
