"""Speeds up bilinear upsampling, which can take half of a segmentation model's run time."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.passes.patches.resize import ResizedAxis, keeps_size, resized_axes, source_coordinates
from trtbuild.passes.speed.channels_last import channels_first, channels_last, is_pointwise

_LONGEST_SIDE = 256  # Beyond this input size, the matmuls cost more than the Resize.
_ALIGNMENT = 8


@rule("Resize")
def resize_to_the_same_size(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Remove a Resize whose output always has the same shape as its input.

    Segmentation heads have one when they resize all feature maps to the size of the largest.
    """
    (source, *_), (result,) = node.inputs, node.outputs
    mode = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    if walk.optional(node, 3) is None or mode == "tf_crop_and_resize":
        return None
    keeps = all(keeps_size(source, result, axis, context) for axis in range(context.rank(source)))
    return op.Identity(source) if keeps else None


@rule("Conv")
def convolution_before_upsampling(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Move a 1x1 convolution in front of the upsampling that feeds it.

    The result is the same, and the convolution runs on fewer pixels.
    """
    source, weight, *bias = node.inputs
    joined = walk.producer(source, "Concat")
    if not is_pointwise(node) or len(source.outputs) > 1:
        return None
    parts = joined.inputs if joined and joined.attrs["axis"] in (1, -3) else [source]
    widths: list[Any] = [part.shape[1] if part.shape else None for part in parts]
    resizes = [_upsampling(part, context) if len(part.outputs) == 1 else None for part in parts]
    if not walk.is_static(widths) or not any(resizes):
        return None
    if len(weight.values) > min(w for w, resize in zip(widths, resizes, strict=True) if resize):
        raise Decline("the convolution outputs more channels than the upsampled tensor has")
    shares, terms = np.split(weight.values, np.cumsum(widths)[:-1], axis=1), []
    for part, share, resize in zip(parts, shares, resizes, strict=True):
        term = op.Conv((resize.inputs[0] if resize else part), np.ascontiguousarray(share), *bias)
        terms.append(_resized_like(op, term, resize) if resize else term)
        bias = []  # Interpolation preserves a constant, so the first term can carry the bias.
    return reduce(op.Add, terms)


@rule("Resize")
def upsampling_as_matmuls(node: gs.Node, op: Formula, context: Context) -> Replacement:
    source = node.inputs[0]
    if node.attrs.get("mode") != "linear" or not _upsampling(node.outputs[0], context):
        return None
    if not isinstance(channels := source.shape[1], int):
        return None
    if max(context.largest(source)[2:]) > _LONGEST_SIDE:
        raise Decline(f"the Resize's input is more than {_LONGEST_SIDE} pixels high or wide")
    blends = {
        axis.index: op.cast(_blend(node, op, axis), walk.dtype_of(source))
        for axis in resized_axes(node, op, context)
        if axis.index >= 2
    }
    if blends.keys() != {2, 3}:
        return None
    down, across = blends[2], blends[3]
    if channels % _ALIGNMENT:
        return op.MatMul(down, op.MatMul(source, op.Transpose(across, perm=[1, 0])))
    wide = op.MatMul(across, channels_last(op, source))
    height, width = op.size(down, 0), op.size(across, 0)
    whole = op.MatMul(down, op.reshape(wide, 0, 0, op.Mul(width, channels)))
    return channels_first(op, op.reshape(whole, 0, height, width, channels))


def _upsampling(result: gs.Tensor, context: Context) -> gs.Node | None:
    """Return the Resize that produces this fp16 image, if it enlarges only the height and width."""
    node = walk.producer(result, "Resize")
    if node is None or not walk.is_dtype(result, "float16") or len(result.shape or ()) != 4:
        return None
    if "axes" in node.attrs or node.attrs.get("antialias"):
        return None
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    before, after = context.largest(node.inputs[0]), context.largest(result)
    grows = all(old < new for old, new in zip(before[2:], after[2:], strict=True))
    return node if grows and before[:2] == after[:2] else None


def _resized_like(op: Formula, tensor: gs.Tensor, resize: gs.Node) -> gs.Tensor:
    """Apply a copy of the `resize` node to a tensor with a different number of channels."""
    if (sizes := walk.optional(resize, 3)) is None:
        (result,) = op.clone(resize, tensor, *resize.inputs[1:])
    else:
        sizes = op.shape(op.size(tensor, 0), op.size(tensor, 1), op.slice(sizes, 0, 2))
        (result,) = op.clone(resize, tensor, None, None, sizes)
    result.shape = [*tensor.shape[:2], *resize.outputs[0].shape[2:]]
    return result


def _blend(node: gs.Node, op: Formula, axis: ResizedAxis) -> gs.Tensor:
    """Return the linear interpolation matrix for one axis, with the shape [new size, old size]."""
    last = op.cast(op.Sub(axis.before, 1), np.float32)
    places = op.Unsqueeze(op.clamp(source_coordinates(node, op, axis), 0.0, last), [1])
    distances = op.Abs(op.Sub(places, op.cast(op.arange(axis.before), np.float32)))
    return op.Relu(op.Sub(1.0, distances))


def speed_up(graph: gs.Graph, context: Context) -> None:
    rewriting(resize_to_the_same_size, convolution_before_upsampling)(graph, context)
    rewriting(upsampling_as_matmuls)(graph, context)
