"""Turns a CNN's strided first convolution into SpaceToDepth and an unstrided convolution.

Tensor cores process at least 8 channels at a time, so on 3 channels they mostly multiply padding.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_FEW_CHANNELS = 4
_SMALLEST_KERNEL = 4  # A 3x3 stem measured faster without this rewrite.
_ALIGNMENT = 16


@rule("Conv")
def space_to_depth_stem(node: gs.Node, op: Ops, context: Context) -> Replacement:
    image, weight = node.inputs[0], walk.constant(node.inputs[1])
    if weight is None or weight.ndim != 4 or not walk.is_dtype(image, "float16", "bfloat16"):
        return None
    block, other = node.attrs.get("strides", [1, 1])
    is_plain = (
        node.attrs.get("group", 1) == 1
        and set(node.attrs.get("dilations", [1])) == {1}
        and node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    )
    is_stem = weight.shape[1] <= _FEW_CHANNELS and min(weight.shape[2:]) >= _SMALLEST_KERNEL
    if not (is_plain and is_stem and block == other > 1):
        return None
    if not all(_is_multiple(size, block, context) for size in (image.shape or [None] * 4)[2:]):
        raise Decline(
            f"the image's height and width are not always a multiple of the stride, {block}"
        )

    # Shift the kernel to start on a block boundary, and zero-pad it to whole blocks.
    pads, kernel = np.reshape(node.attrs.get("pads", [0] * 4), (2, 2)), np.array(weight.shape[2:])
    before = -(-pads[0] // block)
    shift = before * block - pads[0]
    blocks = -(-(shift + kernel) // block)
    after = (pads.sum(0) - kernel) // block + blocks - before
    if (after < 0).any():
        raise Decline("the convolution's stride skips the last rows or columns of its input")
    filled = np.pad(
        weight, [(0, 0), (0, 0), *zip(shift, blocks * block - shift - kernel, strict=True)]
    )
    split = filled.reshape(*weight.shape[:2], blocks[0], block, blocks[1], block)
    weight = split.transpose(0, 3, 5, 1, 2, 4).reshape(len(weight), -1, *blocks)

    deep = op.SpaceToDepth(image, blocksize=block)
    if spare := math.ceil(weight.shape[1] / _ALIGNMENT) * _ALIGNMENT - weight.shape[1]:
        deep = op.Pad(deep, [0, 0, 0, 0, 0, spare, 0, 0])
        weight = np.pad(weight, [(0, 0), (0, spare), (0, 0), (0, 0)])
    return op.Conv(deep, weight, *node.inputs[2:], pads=[*before.tolist(), *after.tolist()])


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
