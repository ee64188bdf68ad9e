"""Rewrites Col2Im, and the variants of Conv and ConvTranspose that TensorRT cannot build."""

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
    is_rtx,
    require_constant,
    rewriting,
    rule,
)


@rule("Col2Im")
def col2im_from_gathers(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Rewrite Col2Im (torch's `fold`) as a Gather and a ReduceSum for each spatial axis.

    Each output pixel gathers its value from every sliding block that covers it, and sums them.
    """
    columns, image_shape, block_shape = node.inputs
    block = require_constant(block_shape, "block shape")
    if (rank := len(block)) > 3:
        raise Decline("the Col2Im has more than three spatial axes")
    strides, dilations = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * rank)
    image = [op.slice(image_shape, 0, axis, axis + 1) for axis in range(rank)]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(block, dilations, strict=True)]
    counts = [
        op.Add(op.Div(op.Add(size, pads[axis] + pads[rank + axis] - spans[axis]), strides[axis]), 1)
        for axis, size in enumerate(image)
    ]
    paired = [0, *(1 + axis + side * rank for axis in range(rank) for side in (0, 1))]
    tensor = op.Transpose(op.reshape(columns, -1, *block, *counts), perm=paired)
    tensor = op.reshape(tensor, -1, *map(op.Mul, counts, block))
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        pixel = op.Unsqueeze(op.Add(op.arange(image[axis]), pads[axis]), [1])
        number = op.Sub(op.Div(pixel, stride), np.arange(math.ceil(spans[axis] / stride)))
        offset = op.Sub(pixel, op.Mul(number, stride))
        exists = op.And(op.Greater(number, -1), op.Less(number, counts[axis]))
        covers = op.And(op.Less(offset, spans[axis]), op.Equal(op.Mod(offset, dilation), 0))
        place = op.Add(op.Mul(op.Div(offset, dilation), counts[axis]), number)
        # Index 0 is the zero padding.
        places = op.Where(op.And(exists, covers), op.Add(place, 1), 0)
        terms = op.Gather(op.pad(tensor, {1 + axis: (1, 0)}), places, axis=1 + axis)
        tensor = op.ReduceSum(terms, [2 + axis], keepdims=0)
    channels = op.Div(op.size(columns, 1), math.prod(block))
    return op.reshape(tensor, op.size(columns, 0), channels, *image)


@rule("ConvTranspose")
def dilation_as_zeros_in_the_kernel(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Dilate the kernel with zeros, as TensorRT's ConvTranspose cannot both stride and dilate."""
    dilations = node.attrs.get("dilations", [1])
    if max(dilations) == 1 or max(node.attrs.get("strides", [1])) == 1:
        return None
    tensor, kernel, *bias = node.inputs
    if not walk.is_static(shape := context.shape(kernel)):
        raise Decline("the kernel size is dynamic")
    for axis, dilation in enumerate(dilations, start=2):
        places = np.arange((shape[axis] - 1) * dilation + 1)
        taps = np.where(places % dilation, shape[axis], places // dilation)
        kernel = op.Gather(op.pad(kernel, {axis: (0, 1)}), taps, axis=axis)
    return op.clone(node, tensor, kernel, *bias, dilations=None, kernel_shape=None)


@rule("Conv")
def conv_1d_as_2d(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Run a 1-D Conv as a 2-D one if a scalar is added to its output.

    TensorRT-RTX folds that scalar into the bias, and then rejects the rank of the new bias.
    """
    x, weight, *bias = node.inputs
    if not is_rtx(context.target) or len(weight.shape or ()) != 3 or not _has_a_scalar_added(node):
        return None
    changes = {
        name: [1, *node.attrs[name]]
        for name in ("kernel_shape", "strides", "dilations")
        if name in node.attrs
    }
    if pads := node.attrs.get("pads"):
        changes["pads"] = [0, pads[0], 0, pads[1]]
    (result,) = op.clone(node, op.Unsqueeze(x, [2]), op.Unsqueeze(weight, [2]), *bias, **changes)
    return op.Squeeze(result, [2])


def _has_a_scalar_added(node: gs.Node) -> bool:
    """Return whether a scalar is added to or subtracted from the node's output.

    Other arithmetic with constants may come in between, as in `node(x) * weights + 1`.
    """
    result = node.outputs[0]
    for reader in (each for each in result.outputs if each.op in ("Add", "Sub", "Mul", "Div")):
        other = reader.inputs[1 if reader.inputs[0] is result else 0]
        if repeated := walk.producer(other, "Expand"):
            other = repeated.inputs[0]
        is_number = walk.scalar(other) is not None or walk.producer(other, "ConstantOfShape")
        if is_number and reader.op in ("Add", "Sub"):
            return True
        if (is_number or walk.constant(other) is not None) and _has_a_scalar_added(reader):
            return True
    return False


patch = rewriting(col2im_from_gathers, dilation_as_zeros_in_the_kernel, conv_1d_as_2d)
