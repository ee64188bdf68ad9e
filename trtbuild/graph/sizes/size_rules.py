"""Computes an op's output shape from symbolic sizes, where ONNX's shape inference cannot."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk

Size: TypeAlias = Any
"""A size in a `Sweep`: a number, a symbol that names an array of sizes, or None if unknown."""

ELEMENTWISE = frozenset(
    """Abs Add And Cast Ceil Clip Div Equal Floor Greater GreaterOrEqual Less LessOrEqual Log Max
    Min Mod Mul Neg Not Or Pow Reciprocal Relu Round Sign Sqrt Sub Sum Where Xor""".split()
)


class _Unknown(Exception):
    """Raised when an op's output shape depends on a rank or a value that is not known."""


@dataclass(frozen=True)
class NodeSizes:
    """Gives a shape rule access to one node's input shapes, and to arithmetic on symbolic sizes."""

    node: gs.Node
    sizes_of: Callable[[gs.Tensor], list[Size] | None]
    items_of: Callable[[gs.Tensor], list[Size] | None]
    compute: Callable[..., Size]
    product: Callable[[list[Size]], Size]

    def sizes(self, index: int = 0) -> list[Size]:
        if (sizes := self.sizes_of(self.node.inputs[index])) is None:
            raise _Unknown
        return sizes

    def items(self, index: int, default: list[Size] | None = None) -> list[Size]:
        tensor = walk.optional(self.node, index)
        if (items := default if tensor is None else self.items_of(tensor)) is None:
            raise _Unknown
        return items

    def axes(self, index: int, count: int) -> list[int]:
        axes = self.items(index, list(range(count)))
        if not all(isinstance(axis, int) for axis in axes):
            raise _Unknown
        return axes


def output_sizes(of: NodeSizes) -> list[list[Size]]:
    """Return the symbolic shapes of a node's outputs, or [] if no rule can compute them."""
    try:
        if (op := of.node.op) == "Split":
            return _split(of)
        if op not in _RULES:
            return []
        shape = _RULES[op](of)
        return [shape, shape] if op == "TopK" else [shape]
    except _Unknown:
        return []


def _broadcast(of: NodeSizes, *shapes: list[Size]) -> list[Size]:
    def wider(one: Size, other: Size) -> Size:
        return one if one == other else of.compute(lambda a, b: np.where(a == 1, b, a), one, other)

    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return [reduce(wider, column) for column in columns][::-1]


def _elementwise(of: NodeSizes) -> list[Size]:
    return _broadcast(of, *(of.sizes(i) for i, tensor in enumerate(of.node.inputs) if tensor.name))


def _matmul(of: NodeSizes) -> list[Size]:
    left, right = of.sizes(0), of.sizes(1)
    columns = right[-1:] if len(right) > 1 else []
    return [*_broadcast(of, left[:-2], right[:-2]), *left[-2:-1], *columns]


def _reshape(of: NodeSizes) -> list[Size]:
    old, new = of.sizes(), of.items(1)
    for axis, (before, size) in enumerate(zip(old, new, strict=False)):
        if not of.node.attrs.get("allowzero") and of.compute(np.equal, size, 0) is not False:
            copied = of.compute(lambda a, b: np.where(b == 0, a, b), before, size)
            new[axis] = before if size in (0, before) else copied
    if -1 not in new:
        return [size if of.compute(np.less, size, 0) is False else None for size in new]
    rest, whole = Counter(new) - Counter([-1]), Counter(old)
    if None in old or None in new:
        inferred = None
    else:  # Cancelling the common factors first keeps the arrays small.
        above, below = (of.product(list(c.elements())) for c in (whole - rest, rest - whole))
        inferred = of.compute(np.floor_divide, above, below)
    return [inferred if size == -1 else size for size in new]


def _flatten(of: NodeSizes) -> list[Size]:
    sizes, axis = of.sizes(), of.node.attrs.get("axis", 1)
    return [of.product(sizes[:axis]), of.product(sizes[axis:])]


def _concat(of: NodeSizes) -> list[Size]:
    sizes, axis = of.sizes(), of.node.attrs["axis"]
    parts = (of.sizes(index)[axis] for index in range(len(of.node.inputs)))
    sizes[axis] = reduce(partial(of.compute, operator.add), parts)
    return sizes


def _split(of: NodeSizes) -> list[list[Size]]:
    def part(whole: Any, count: int, index: int) -> Any:
        full = -(-whole // count)
        return np.minimum(full, whole - index * full)

    sizes, count = of.sizes(), len(of.node.outputs)
    axis = of.node.attrs.get("axis", 0) % len(sizes)
    parts = of.items(1, [of.compute(part, sizes[axis], count, index) for index in range(count)])
    return [[*sizes[:axis], each, *sizes[axis + 1 :]] for each in parts]


def _pad(of: NodeSizes) -> list[Size]:
    sizes, pads = of.sizes(), of.items(1)
    axes = of.axes(3, len(sizes))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        sizes[axis] = of.compute(lambda n, a, b: n + a + b, sizes[axis], before, after)
    return sizes


def _steps(start: Any, end: Any, step: Any) -> Any:
    return np.maximum(-((start - end) // step), 0).astype(np.int64)


def _sliced(size: Any, start: Any, end: Any, step: Any) -> Any:
    start, end = (np.where(at < 0, np.minimum(at, 0) + size, at) for at in (start, end))
    back = np.less(step, 0).astype(np.int64)
    return _steps(np.clip(start, 0, size - back), np.clip(end, -back, size - back), step)


def _slice(of: NodeSizes) -> list[Size]:
    sizes, starts = of.sizes(), of.items(1)
    bounds = zip(starts, of.items(2), of.items(4, [1] * len(starts)), strict=True)
    for axis, each in zip(of.axes(3, len(starts)), bounds, strict=True):
        sizes[axis] = of.compute(_sliced, sizes[axis], *each)
    return sizes


def _windows(size: Any, before: int, after: int, extent: int, stride: int, ceils: int) -> Any:
    count = (size + before + after - extent + ceils * (stride - 1)) // stride + 1
    # ONNX drops a last window that would start in the padding.
    return count - (ceils & ((count - 1) * stride >= size + before))


def _sliding(of: NodeSizes) -> list[Size]:
    (batch, channels, *sizes), attrs = of.sizes(), of.node.attrs
    kernel, rank = attrs.get("kernel_shape") or of.sizes(1)[2:], len(sizes)
    pads, is_same = attrs.get("pads", [0] * 2 * rank), "SAME" in attrs.get("auto_pad", "")
    if "output_shape" in attrs or not walk.is_static(kernel):
        raise _Unknown
    for axis, size in enumerate(sizes):
        stride, dilation = (attrs.get(name, [1] * rank)[axis] for name in ("strides", "dilations"))
        extent, (before, after) = (kernel[axis] - 1) * dilation + 1, pads[axis::rank]
        if of.node.op == "ConvTranspose":
            extra = extent - stride + attrs.get("output_padding", [0] * rank)[axis] - before - after
            sizes[axis] = of.compute(
                lambda n, s, k: n * s + k, size, stride, 0 if is_same else extra
            )
        elif is_same:
            sizes[axis] = of.compute(_steps, 0, size, stride)
        else:
            ceils = attrs.get("ceil_mode", 0)
            sizes[axis] = of.compute(_windows, size, before, after, extent, stride, ceils)
    return [batch, None if "Conv" in of.node.op else channels, *sizes]


def _scaled(size: Any, scale: Any) -> Any:
    return (np.asarray(size, np.float32) * np.asarray(scale, np.float32)).astype(np.int64)


def _resize(of: NodeSizes) -> list[Size]:
    if of.node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise _Unknown
    sizes, given = of.sizes(), of.items(3, [])
    for place, axis in enumerate(of.node.attrs.get("axes", range(len(sizes)))):
        sizes[axis] = (
            given[place] if given else of.compute(_scaled, sizes[axis], of.items(2)[place])
        )
    return sizes


def _blocks(of: NodeSizes) -> list[Size]:
    (batch, channels, *sizes), block = of.sizes(), of.node.attrs["blocksize"]
    spatial = np.multiply if of.node.op == "DepthToSpace" else np.floor_divide
    deep = np.floor_divide if of.node.op == "DepthToSpace" else np.multiply
    sizes = [of.compute(spatial, size, block) for size in sizes]
    return [batch, of.compute(deep, channels, block**2), *sizes]


def _top_k(of: NodeSizes) -> list[Size]:
    sizes = of.sizes()
    (sizes[of.node.attrs.get("axis", -1)],) = of.items(1)
    return sizes


def _stft(of: NodeSizes) -> list[Size]:
    (length,) = of.sizes(2) if walk.optional(of.node, 2) else of.items(3)
    frames = of.compute(_windows, of.sizes()[1], 0, 0, length, *of.items(1), 0)
    bins = of.compute(lambda n: n // 2 + 1, length) if of.node.attrs.get("onesided", 1) else length
    return [of.sizes()[0], frames, bins, 2]


_RULES: dict[str, Callable[[NodeSizes], list[Size]]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"), _sliding),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    "Concat": _concat,
    "ConstantOfShape": lambda of: of.items(0),
    "Expand": lambda of: _broadcast(of, of.sizes(), of.items(1)),
    "Flatten": _flatten,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": lambda of: [of.compute(_steps, *of.items(0), *of.items(1), *of.items(2))],
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "STFT": _stft,
    "Tile": lambda of: list(map(partial(of.compute, operator.mul), of.sizes(), of.items(1))),
    "TopK": _top_k,
}
