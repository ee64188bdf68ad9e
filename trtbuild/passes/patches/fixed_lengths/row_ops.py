"""Rewrites the ops that rearrange a padded tensor, or that process each of its rows separately."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.passes.patches.fixed_lengths.counts import split_by_counts
from trtbuild.passes.patches.fixed_lengths.padded import (
    Padded,
    PaddedCall,
    PaddedRule,
    Value,
    compacted,
)
from trtbuild.passes.patches.masking import ELEMENTWISE

_BY_ROW = """AveragePool BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool MaxPool
    Resize""".split()
_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Split"), 0),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax"), -1),
}
_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")


def _aligned(call: PaddedCall) -> Value | None:
    """Apply an elementwise op to tensors that are padded to a fixed length.

    Return None unless broadcasting puts the padding of all the operands on the same axis.
    """
    padded = [each for each in call.operands if isinstance(each, Padded)]
    if not padded:
        return call.clone()[0]
    if len({each.axis - each.rank for each in padded}) > 1:
        return None
    least = min(padded, key=lambda each: each.capacity)
    cut = {
        f"at{index}": call.op.slice(each.tensor, each.axis, 0, least.capacity)
        for index, each in enumerate(call.operands)
        if isinstance(each, Padded) and each.capacity > least.capacity
    }
    (result,) = call.clone(**cut)
    return least.with_tensor(result, least.axis - least.rank + len(result.shape))


def _by_row(call: PaddedCall) -> Value | None:
    data, *others = call.operands
    mixes_rows = call.node.attrs.get("transA") or any(isinstance(each, Padded) for each in others)
    if not isinstance(data, Padded) or data.axis or data.rank < 2 or mixes_rows:
        return None
    (result,) = call.clone()
    return data.with_tensor(result) if result.shape[0] == data.capacity else None


def _matmul(call: PaddedCall) -> Value | None:
    """Rewrite a MatMul whose operands are padded on a batch axis, or its first one on the rows."""
    padded = (each for each in call.operands if isinstance(each, Padded))
    are_matrices = all(len(each.shape) > 1 for each in call.tensors)
    if are_matrices and all(each.axis < each.rank - 2 for each in padded):
        return _aligned(call)
    return _by_row(call)


def along_another_axis(call: PaddedCall) -> list[Value] | None:
    data, node = call.operands[0], call.node
    if not isinstance(data, Padded):
        return None
    axis = node.attrs.get("axis", _DEFAULT_AXIS.get(node.op, -1)) % data.rank
    if axis == data.axis or (node.op == "LayerNormalization" and axis < data.axis):
        return None
    is_dropped = node.attrs.get("keepdims") == 0 and axis < data.axis
    padded_axis = data.axis - 1 if is_dropped else data.axis
    return [data.with_tensor(each, padded_axis) for each in call.clone()]


def _split(call: PaddedCall) -> list[Value] | None:
    if not isinstance(call.tensor(1), gs.Variable):
        return along_another_axis(call)
    axis = call.node.attrs.get("axis", 0) % len(call.tensor(0).shape)
    return split_by_counts(call, axis) if getattr(call.operands[0], "axis", None) == axis else None


def _axes(call: PaddedCall) -> list[int] | None:
    return call.node.attrs.get("axes") or (call.max_values(1) if call.tensor(1) else None)


def _rearranged(call: PaddedCall) -> Value | None:
    data, node = call.operands[0], call.node
    if not isinstance(data, Padded):
        return None
    (result,), axes = call.clone(), _axes(call)
    if node.op == "Transpose":
        order = list(node.attrs.get("perm", range(data.rank)[::-1]))
        return data.with_tensor(result, order.index(data.axis))
    if axes is None:
        return None
    if node.op == "Unsqueeze":
        rank = len(result.shape)
        return data.with_tensor(result, int(np.delete(np.arange(rank), axes)[data.axis]))
    kept = np.delete(np.arange(data.rank), axes).tolist()
    return data.with_tensor(result, kept.index(data.axis)) if data.axis in kept else result


def _reduced(call: PaddedCall) -> Value | None:
    data, node = call.operands[0], call.node
    if not isinstance(data, Padded):
        return None
    axes = [axis % data.rank for axis in _axes(call) or range(data.rank)]
    if data.axis not in axes:
        drops_axes = node.attrs.get("keepdims") == 0
        dropped = sum(axis < data.axis for axis in axes) if drops_axes else 0
        return data.with_tensor(call.clone()[0], data.axis - dropped)
    lowest, highest = walk.limits(data.tensor)
    neutral = {"ReduceMax": lowest, "ReduceMin": highest, **dict.fromkeys(_SUMS, 0)}
    if node.op not in neutral:
        return None
    return call.clone(at0=data.masked(call.op, neutral[node.op]))[0]


def _concat(call: PaddedCall) -> Value | None:
    padded, op = [each for each in call.operands if isinstance(each, Padded)], call.op
    if not padded or (axis := call.node.attrs["axis"] % padded[0].rank) != padded[0].axis:
        return _aligned(call)
    if any(each.axis != axis for each in padded):
        return None
    are_real = [
        op.reshape(each.is_real(op), -1)
        if isinstance(each, Padded)
        else np.ones(call.max_shape(index)[axis], bool)
        for index, each in enumerate(call.operands)
    ]
    order = compacted(op, op.Concat(*are_real, axis=0))
    return order.with_tensor(op.Gather(call.clone()[0], order.tensor, axis=axis), axis)


def _gather(call: PaddedCall) -> Value | None:
    (data, indices), node, op = call.operands, call.node, call.op
    rank, depth = (len(each.shape) for each in call.tensors)
    axis = node.attrs.get("axis", 0) % rank
    if node.op == "GatherND":
        read = call.tensor(1).shape[-1]
        fits = not node.attrs.get("batch_dims") and getattr(data, "axis", 0) < read
        if not isinstance(indices, Padded) or not fits:
            return None
        return indices.with_tensor(call.clone(at1=indices.masked(op, 0))[0])
    chosen = indices.masked(op, 0) if isinstance(indices, Padded) else call.tensor(1)
    if isinstance(data, Padded) and data.axis == axis:
        chosen = op.from_start(chosen, op.reshape(data.count))
    (result,) = call.clone(at1=chosen)
    is_elementwise = node.op == "GatherElements"
    if not isinstance(data, Padded) or data.axis == axis:
        if not isinstance(indices, Padded):
            return result
        return indices.with_tensor(result, indices.axis if is_elementwise else axis + indices.axis)
    if is_elementwise:
        return data.with_tensor(result)
    shift = depth - 1 if axis < data.axis else 0
    return None if isinstance(indices, Padded) else data.with_tensor(result, data.axis + shift)


def _scatter(call: PaddedCall) -> Value | None:
    """Rewrite a scatter whose indices are padded to a fixed length.

    The padding entries write to an extra row of the data, which is then sliced off.
    """
    data, indices, _ = call.operands
    op, axis = call.op, call.node.attrs.get("axis", 0) % len(call.tensor(0).shape)
    if not isinstance(indices, Padded):
        (result,) = call.clone()
        return data.with_tensor(result) if isinstance(data, Padded) else result
    if call.node.op == "ScatterND" and call.tensor(1).shape[-1] != 1:
        return None
    size = op.size(call.tensor(0), axis)
    longer = op.pad(call.tensor(0), {axis: (0, 1)})
    result = op.slice(call.clone(at0=longer, at1=indices.masked(op, size))[0], axis, 0, size)
    return data.with_tensor(result) if isinstance(data, Padded) else result


def _roi_align(call: PaddedCall) -> Value | None:
    features, boxes, images = call.operands
    are_padded = isinstance(boxes, Padded) and isinstance(images, Padded)
    if isinstance(features, Padded) or not are_padded:
        return None
    return boxes.with_tensor(
        call.clone(at1=boxes.masked(call.op, 0), at2=images.masked(call.op, 0))[0]
    )


def _grid_sample(call: PaddedCall) -> Value | None:
    """Sample a feature map at a padded list of points, as for the descriptors of keypoints."""
    features, grid = call.operands
    has_padded_points = isinstance(grid, Padded) and 0 < grid.axis < grid.rank - 1
    if isinstance(features, Padded) or not has_padded_points:
        return None
    return grid.with_tensor(call.clone(at1=grid.masked(call.op, 0))[0], grid.axis + 1)


RULES: dict[str, PaddedRule] = {
    **dict.fromkeys(ELEMENTWISE, _aligned),
    **dict.fromkeys(_BY_ROW, _by_row),
    **dict.fromkeys(_DEFAULT_AXIS, along_another_axis),
    **dict.fromkeys(("Squeeze", "Transpose", "Unsqueeze"), _rearranged),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", *_SUMS), _reduced),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gather),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    "Concat": _concat,
    "GridSample": _grid_sample,
    "MatMul": _matmul,
    "RoiAlign": _roi_align,
    "Split": _split,
}
