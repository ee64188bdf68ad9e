"""Upsamples with an ordinary convolution and a pixel shuffle that moves whole runs of channels.

A strided ConvTranspose runs on slow kernels, and in 3-D off the tensor cores. Each position inside
a stride has its own small kernel, so one Conv can compute all of them as extra output channels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.formula import END, Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.speed.convolutions import Convolution


@rule("ConvTranspose")
def transposed_convolution_as_subpixels(
    node: gs.Node, op: Formula, context: Context
) -> Replacement:
    conv = Convolution.of(node)
    if conv is None or conv.groups > 1 or conv.is_dilated or max(conv.strides) == 1:
        return None
    strides, taps = conv.strides, -(-conv.kernel // conv.strides)
    if len(strides) < 3 and max(taps) == 1:  # TensorRT's own kernel is faster for these.
        return None
    weight, width = _by_position(conv.weight, strides, taps), conv.weight.shape[1]
    bias = [] if conv.bias is None else [np.tile(conv.bias, math.prod(strides))]
    # The result is longer than ConvTranspose's by `spare`, unless `output_padding` outweighs it.
    spare = taps * strides - conv.kernel + conv.after - node.attrs.get("output_padding", 0)
    more = -(np.minimum(spare, 0) // strides)
    if max(taps) == 1 and not more.any():
        product = op.MatMul(op.moveaxis(node.inputs[0], 1, -1), weight.reshape(len(weight), -1).T)
        pixels = op.Add(product, *bias) if bias else product
    else:
        pads = [*(taps - 1).tolist(), *(taps - 1 + more).tolist()]
        pixels = op.moveaxis(op.Conv(node.inputs[0], weight, *bias, pads=pads), 1, -1)
    result, spare = _shuffled(op, pixels, strides.tolist(), width), spare + more * strides
    if conv.before.any() or spare.any():
        axes = np.arange(1, 1 + len(strides))
        result = op.Slice(result, conv.before, np.where(spare, -spare, END), axes)
    return op.moveaxis(result, -1, 1)


@rule("DepthToSpace")
def pixel_shuffle_of_whole_channels(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Reorder a convolution's filters, so that the shuffle after it need not split channels up."""
    source = walk.producer(node.inputs[0], "Conv")
    conv = Convolution.of(source) if source else None
    if source is None or conv is None or conv.groups > 1 or node.attrs.get("mode") != "CRD":
        return None
    if len(node.inputs[0].outputs) > 1 or node.inputs[0].name in walk.exposed(op.graph):
        return None
    block = node.attrs["blocksize"]
    order = np.arange(len(conv.weight)).reshape(-1, block**2).T.ravel()
    constants = (each[order] for each in (conv.weight, conv.bias) if each is not None)
    pixels = op.moveaxis(op.clone(source, source.inputs[0], *constants)[0], 1, -1)
    return op.moveaxis(_shuffled(op, pixels, [block, block], len(order) // block**2), -1, 1)


def _by_position(weight: Array, strides: Array, taps: Array) -> Array:
    """Turn a ConvTranspose's weight into a Conv's, with the filters ordered by output position."""
    rank, ends = len(strides), taps * strides - weight.shape[2:]
    filled = np.pad(weight, [(0, 0), (0, 0), *((0, end) for end in ends)])
    split = filled.reshape(*weight.shape[:2], *np.column_stack([taps, strides]).ravel())
    tap_axes, position_axes = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    ordered = np.flip(split, tuple(tap_axes)).transpose(*position_axes, 1, 0, *tap_axes)
    return np.ascontiguousarray(ordered.reshape(-1, len(weight), *taps))


def _shuffled(op: Formula, pixels: gs.Tensor, blocks: Sequence[int], width: int) -> gs.Tensor:
    """Spread the channels of each channels-last pixel over a block of pixels, `width` to each."""
    rank = len(blocks)
    sides = op.sizes(pixels)[1:-1]
    split = op.reshape(pixels, *[0] * (1 + rank), *blocks, width)
    paired = (axis + side * rank for axis in range(1, 1 + rank) for side in (0, 1))
    ordered = op.Transpose(split, perm=[0, *paired, 1 + 2 * rank]) if rank > 1 else split
    return op.reshape(ordered, 0, *map(op.Mul, sides, blocks), width)


shuffle = rewriting(transposed_convolution_as_subpixels, pixel_shuffle_of_whole_channels)
