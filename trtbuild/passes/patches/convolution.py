"""Col2Im, and convolutions over one spatial axis."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import (
    Context,
    Decline,
    Replacement,
    fixed,
    require_affordable,
    rewriting,
    rule,
)


@rule("Col2Im")
def col2im_as_a_transposed_convolution(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """A one-hot kernel sends each row of a column to its place in the block."""
    columns, image_shape, block_shape = node.inputs
    block = fixed(block_shape, "block shape")
    rank, taps = len(block), math.prod(block)
    if rank > 3:
        raise Decline("it has more than three spatial axes")
    require_affordable(taps * taps)
    strides, dilations = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * rank)
    image = [op.slice(image_shape, 0, axis, axis + 1) for axis in range(rank)]
    counts = []
    for axis, size in enumerate(image):
        slack = pads[axis] + pads[rank + axis] - dilations[axis] * (block[axis] - 1) - 1
        counts.append(op.Add(op.Div(op.Add(size, slack), strides[axis]), 1))
    kernel = op.like(columns, np.eye(taps).reshape(taps, 1, *block))
    blocks = op.reshape(columns, -1, taps, *counts)
    summed = op.ConvTranspose(blocks, kernel, strides=strides, dilations=dilations)
    for axis, size in enumerate(image):  # the blocks may stop short of the image's end
        summed = op.resized(op.slice(summed, 2 + axis, pads[axis]), 2 + axis, size)
    return op.reshape(summed, op.size(columns, 0), op.Div(op.size(columns, 1), taps), *image)


@rule("ConvTranspose")
def dilation_as_zeros_in_the_kernel(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """TensorRT has a transposed convolution with strides, or with dilations, but not with both."""
    dilations = node.attrs.get("dilations", [1])
    if max(dilations) == 1 or max(node.attrs.get("strides", [1])) == 1:
        return None
    tensor, kernel, *bias = node.inputs
    if not walk.is_static(shape := context.shape(kernel)):
        raise Decline("the size of its kernel is dynamic")
    for axis, dilation in enumerate(dilations, start=2):
        places = np.arange((shape[axis] - 1) * dilation + 1)
        taps = np.where(places % dilation, shape[axis], places // dilation)
        kernel = op.Gather(op.pad(kernel, {axis: (0, 1)}), taps, axis=axis)
    return op.again(node, tensor, kernel, *bias, dilations=None, kernel_shape=None)


patch = rewriting(col2im_as_a_transposed_convolution, dilation_as_zeros_in_the_kernel)
