"""Rewrites LpPool, MaxUnpool, and pooling with dilations, an indices output or `ceil_mode`."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import END, Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_MAX_TAPS = 512


@dataclass(frozen=True)
class _PooledAxis:
    """The kernel size, stride, dilation and padding of a pooling window along one spatial axis."""

    index: int
    kernel: int
    stride: int
    dilation: int
    before: Any
    after: Any
    overhang: int
    """How far beyond the padding a window may extend because of `ceil_mode`."""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _axes(node: gs.Node, op: Formula) -> list[_PooledAxis]:
    kernel, mode = node.attrs["kernel_shape"], node.attrs.get("auto_pad", "NOTSET")
    rank, axes = len(kernel), []
    strides, dilations = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * rank)
    for i, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        span, overhang = (kernel[i] - 1) * dilation + 1, 0
        before, after = pads[i], pads[rank + i]
        if mode.startswith("SAME"):
            last = op.Mod(op.Sub(op.size(node.inputs[0], 2 + i), 1), stride)
            total = op.Max(op.Sub(span - 1, last), 0)
            half = op.Div(total, 2)
            rest = op.Sub(total, half)
            before, after = (half, rest) if mode == "SAME_UPPER" else (rest, half)
        elif mode == "NOTSET" and node.attrs.get("ceil_mode"):
            # A window may extend past the end, as long as it starts before the padding.
            overhang = max(0, min(stride - 1, span - 1 - after))
        axes.append(_PooledAxis(2 + i, kernel[i], stride, dilation, before, after, overhang))
    return axes


def _is_dilated(node: gs.Node) -> bool:
    return max(node.attrs.get("dilations", [1])) > 1


def _padded(op: Formula, tensor: gs.Tensor, axes: list[_PooledAxis], fill: Any) -> gs.Tensor:
    widths = {a.index: (a.before, op.Add(op.shape(a.after), a.overhang)) for a in axes}
    return op.pad(tensor, widths, fill)


def _taps(op: Formula, padded: gs.Tensor, axes: list[_PooledAxis]) -> list[gs.Tensor]:
    """Return one strided slice of the padded input for each position in the pooling kernel.

    Slice `k` holds element `k` of every window, so pooling is an elementwise op over the slices.
    """
    if math.prod(axis.kernel for axis in axes) > _MAX_TAPS:
        raise Decline(f"the pooling window has more than {_MAX_TAPS} elements")
    places, strides = [axis.index for axis in axes], [axis.stride for axis in axes]
    taps = []
    for starts in itertools.product(*(range(0, axis.span, axis.dilation) for axis in axes)):
        ends = [start + 1 - axis.span or END for start, axis in zip(starts, axes, strict=True)]
        taps.append(op.Slice(padded, list(starts), ends, places, strides))
    return taps


def _over_windows(
    op: Formula, combine: str, padded: gs.Tensor, axes: list[_PooledAxis]
) -> gs.Tensor:
    """Compute sum pooling (`combine="Add"`) or max pooling ("Max"), one axis at a time."""
    for axis in axes:
        padded = reduce(getattr(op, combine), _taps(op, padded, [axis]))
    return padded


@rule("AveragePool", "MaxPool")
def oversized_window_as_global_pool(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Replace a pool whose one window always covers the input, which `ceil_mode` allows."""
    if not node.attrs.get("ceil_mode") or _is_dilated(node) or len(node.outputs) > 1:
        return None
    if any(node.attrs.get("pads", [])) or node.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    kernel, largest = node.attrs["kernel_shape"], context.sizes.largest(node.inputs[0])
    if largest is None or any(size > k for size, k in zip(largest[2:], kernel, strict=True)):
        return None
    pool = op.ReduceMax if node.op == "MaxPool" else op.ReduceMean
    return pool(node.inputs[0], axes=list(range(2, len(largest))))


@rule("MaxPool")
def max_pool_from_slices(node: gs.Node, op: Formula, context: Context) -> Replacement:
    gives_indices = len(node.outputs) > 1 and node.outputs[1].name
    if not gives_indices and not _is_dilated(node):
        return None
    tensor, axes = node.inputs[0], _axes(node, op)
    rank = context.rank(tensor)
    padded = _padded(op, tensor, axes, -np.inf)
    if not gives_indices:
        return _over_windows(op, "Max", padded, axes)
    first, *others = _taps(op, padded, axes)
    order = [0, 1, *range(2, rank)[:: -1 if node.attrs.get("storage_order") else 1]]
    sizes = op.sizes(tensor)
    steps = {axis: op.product([sizes[a] for a in order[i + 1 :]]) for i, axis in enumerate(order)}
    places = list(itertools.product(*(range(0, axis.span, axis.dilation) for axis in axes)))
    columns = zip(axes, zip(*places, strict=True), strict=True)
    offsets = reduce(op.Add, (op.Mul(np.array(p), steps[a.index]) for a, p in columns))
    best, winner = first, op.constant(0, np.int32)
    for number, tap in enumerate(others, start=1):  # On a tie, the first element wins.
        winner = op.Where(op.Greater(tap, best), np.int32(number), winner)
        best = op.Max(best, tap)
    corners = [op.positions(best, 0), op.positions(best, 1)]
    corners += [op.Sub(op.Mul(op.positions(best, a.index), a.stride), a.before) for a in axes]
    origin = reduce(op.Add, (op.Mul(corner, steps[axis]) for axis, corner in enumerate(corners)))
    return best, op.Add(origin, op.Gather(offsets, winner))


@rule("AveragePool")
def average_pool_from_slices(node: gs.Node, op: Formula, context: Context) -> Replacement:
    counts_pads = node.attrs.get("count_include_pad")
    if not _is_dilated(node) and not (counts_pads and node.attrs.get("ceil_mode")):
        return None
    tensor, axes = node.inputs[0], _axes(node, op)
    if not _is_dilated(node) and not any(axis.overhang for axis in axes):
        return op.clone(node, ceil_mode=0)
    context.rank(tensor)
    counted = op.Expand(op.like(tensor, 1), op.shape(1, 1, *op.sizes(tensor)[2:]))
    counted = op.pad(counted, {a.index: (a.before, a.after) for a in axes}, int(bool(counts_pads)))
    # torch does not count the overhang. For dilated pools, which torch lacks, ONNX's tests do.
    counts_overhang = int(bool(counts_pads and _is_dilated(node)))
    counted = op.pad(counted, {a.index: (0, a.overhang) for a in axes}, counts_overhang)
    sums = _over_windows(op, "Add", _padded(op, tensor, axes, 0), axes)
    return op.Div(sums, _over_windows(op, "Add", counted, axes))


@rule("AveragePool", "MaxPool")
def ceil_mode_as_padding(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Replace a pooling node's `ceil_mode` with explicit padding.

    ONNX drops a last window that would start in the padding, but TensorRT keeps it.
    """
    if not node.attrs.get("ceil_mode") or node.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    axes = _axes(node, op)
    if all(axis.overhang == axis.stride - 1 for axis in axes):
        return None
    pads = [*(axis.before for axis in axes), *(axis.after + axis.overhang for axis in axes)]
    return op.clone(node, ceil_mode=0, pads=pads)


@rule("LpPool")
def lp_pool_from_slices(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, power = node.inputs[0], node.attrs.get("p", 2)
    if power == 2 and not _is_dilated(node) and not node.attrs.get("ceil_mode"):
        return None
    context.rank(tensor)
    axes, powers = _axes(node, op), op.Pow(op.Abs(tensor), op.like(tensor, power))
    sums = _over_windows(op, "Add", _padded(op, powers, axes, 0), axes)
    return op.Pow(sums, op.like(tensor, 1 / power))


@rule("MaxUnpool")
def max_unpool_as_a_scatter(node: gs.Node, op: Formula, context: Context) -> Replacement:
    values, indices = node.inputs[:2]
    if (shape := walk.optional(node, 2)) is None:
        sizes = [op.size(values, 0), op.size(values, 1)]
        for axis in _axes(node, op):
            starts = op.Mul(op.Sub(op.size(values, axis.index), 1), axis.stride)
            sizes.append(op.Add(starts, axis.kernel - axis.before - axis.after))
        shape = op.shape(*sizes)
    zeros = op.reshape(op.Expand(op.like(values, 0), shape), -1)
    flat = op.ScatterElements(zeros, op.reshape(indices, -1), op.reshape(values, -1))
    return op.Reshape(flat, shape)


patch = rewriting(
    oversized_window_as_global_pool,
    max_pool_from_slices,
    average_pool_from_slices,
    ceil_mode_as_padding,
    lp_pool_from_slices,
    max_unpool_as_a_scatter,
)
