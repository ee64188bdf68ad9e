"""Turns a CNN's strided first convolution into SpaceToDepth and an unstrided convolution.

Tensor cores process at least 8 channels at a time, so on 3 channels they mostly multiply padding.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.passes.speed.convolutions import Convolution

_FEW_CHANNELS = 4
_SMALLEST_KERNEL = 4  # A 3x3 stem measured faster without this rewrite.
_ALIGNMENT = 16


@rule("Conv")
def space_to_depth_stem(node: gs.Node, op: Formula, context: Context) -> Replacement:
    image, conv = node.inputs[0], Convolution.of(node)
    if conv is None or conv.weight.ndim < 4 or conv.groups > 1 or conv.is_dilated:
        return None
    block, other = conv.strides[-2:].tolist()
    is_stem = conv.weight.shape[1] <= _FEW_CHANNELS and min(conv.kernel[-2:]) >= _SMALLEST_KERNEL
    if not (is_stem and block == other > 1):
        return None
    if not all(_is_multiple(size, block, context) for size in image.shape[-2:]):
        raise Decline(
            f"the image's height and width are not always a multiple of the stride, {block}"
        )

    # Shift the kernel to start on a block boundary, and zero-pad it to whole blocks.
    start, end, kernel = conv.before[-2:], conv.after[-2:], conv.kernel[-2:]
    before = -(-start // block)
    shift = before * block - start
    blocks = -(-(shift + kernel) // block)
    after = (start + end - kernel) // block + blocks - before
    if (after < 0).any():
        raise Decline("the convolution's stride skips the last rows or columns of its input")
    leading = conv.weight.shape[:-2]
    widths = zip(shift, blocks * block - shift - kernel, strict=True)
    filled = np.pad(conv.weight, [*[(0, 0)] * len(leading), *widths])
    split = filled.reshape(*leading, blocks[0], block, blocks[1], block)
    weight = np.moveaxis(split, [-3, -1], [1, 2]).reshape(len(split), -1, *leading[2:], *blocks)

    deep = _space_to_depth(op, image, block, leading[1])
    if spare := -weight.shape[1] % _ALIGNMENT:
        deep = op.pad(deep, {1: (0, spare)})
        weight = np.pad(weight, [(0, 0), (0, spare), *[(0, 0)] * (weight.ndim - 2)])
    pads = np.concatenate([conv.before[:-2], before, conv.after[:-2], after]).tolist()
    strides = [*conv.strides[:-2].tolist(), 1, 1]
    return op.Conv(deep, weight, *node.inputs[2:], pads=pads, strides=strides)


def _space_to_depth(op: Formula, image: gs.Tensor, block: int, channels: int) -> gs.Tensor:
    """Apply SpaceToDepth to an image, or to each frame of a video."""
    if len(image.shape) == 4:
        return op.SpaceToDepth(image, blocksize=block)
    height, width = (op.Div(op.size(image, axis), block) for axis in (3, 4))
    split = op.reshape(image, 0, 0, 0, height, block, width, block)
    ordered = op.Transpose(split, perm=[0, 4, 6, 1, 2, 3, 5])
    return op.reshape(ordered, 0, channels * block**2, op.size(image, 2), height, width)


def _is_multiple(size: object, block: int, context: Context) -> bool:
    if isinstance(size, int):
        return size % block == 0
    spans = [
        profile[size] for profile in context.profiles if isinstance(size, str) and size in profile
    ]
    return bool(spans) and all(
        span.min % block == 0 and (span.min == span.max or span.step % block == 0) for span in spans
    )


deepen = rewriting(space_to_depth_stem)
