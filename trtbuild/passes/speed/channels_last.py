"""Keeps tensors channels-last (NHWC) between convolutions and transformer layers.

TensorRT stores the tensors of a 16-bit convolution channels-last. So a transpose to that layout is
free, while flattening the pixels of a channels-first tensor copies all the data twice.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.targets.table import HALF

_LAST, _FIRST, _SWAP = [0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 1]
_INVERSES = [[_LAST, _FIRST], [_FIRST, _LAST]]


def channels_last(op: Formula, image: gs.Tensor) -> gs.Tensor:
    return op.Transpose(image, perm=_LAST)


def channels_first(op: Formula, image: gs.Tensor) -> gs.Tensor:
    return op.Transpose(image, perm=_FIRST)


def is_pointwise(convolution: gs.Node) -> bool:
    """Return whether a Conv is a plain 1x1 convolution in fp16 or bf16."""
    weight, attrs = walk.constant(convolution.inputs[1]), convolution.attrs
    return (
        weight is not None
        and weight.shape[2:] == (1, 1)
        and walk.is_dtype(convolution.inputs[0], *HALF)
        and {attrs.get("group", 1), *attrs.get("strides", [])} == {1}
        and not any(attrs.get("pads", []))
    )


@rule("Transpose")
def pixels_to_tokens(node: gs.Node, op: Formula, context: Context) -> Replacement:
    flat = node.inputs[0]
    reshape = walk.producer(flat, "Reshape")
    if node.attrs.get("perm") != _SWAP or not reshape or not _flattens(reshape.inputs[0], flat):
        return None
    return op.reshape(channels_last(op, reshape.inputs[0]), 0, -1, flat.shape[1])


@rule("Reshape")
def tokens_to_pixels(node: gs.Node, op: Formula, context: Context) -> Replacement:
    (flat, sizes), (image,) = node.inputs, node.outputs
    swap = walk.producer(flat, "Transpose")
    if not swap or swap.attrs.get("perm") != _SWAP or not _flattens(image, flat):
        return None
    if not walk.is_static(sides := image.shape[2:]):
        # A 0 in the shape would copy the wrong axis after the move.
        if not node.attrs.get("allowzero"):
            return None
        sides = op.slice(sizes, 0, 2, 3), op.slice(sizes, 0, 3, 4)
    return channels_first(op, op.reshape(swap.inputs[0], 0, *sides, flat.shape[1]))


@rule("Conv")
def projection_of_tokens(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Turn a 1x1 convolution next to a transformer block into a MatMul on the tokens."""
    (image, weight, *bias), (result,) = node.inputs, node.outputs
    before = walk.producer(image, "Transpose")
    comes_from_tokens = before is not None and before.attrs.get("perm") == _FIRST
    consumers = {(n.op, *n.attrs.get("perm", ())) for n in result.outputs}
    goes_to_tokens = consumers == {("Transpose", *_LAST)}
    if not is_pointwise(node) or not (comes_from_tokens or goes_to_tokens):
        return None
    if walk.producer(image, "SpaceToDepth", "Pad"):  # A network's stem is faster as a convolution.
        return None
    product = op.MatMul(channels_last(op, image), np.ascontiguousarray(weight.values[:, :, 0, 0].T))
    return channels_first(op, op.Add(product, *bias) if bias else product)


@rule("Transpose")
def inverse_transposes_removed(node: gs.Node, op: Formula, context: Context) -> Replacement:
    first = walk.producer(node.inputs[0], "Transpose")
    orders = [each.attrs.get("perm") for each in (first, node) if each]
    return op.Identity(first.inputs[0]) if first and orders in _INVERSES else None


def _flattens(image: gs.Tensor, flat: gs.Tensor) -> bool:
    """Return whether `image` is a 16-bit [n, c, h, w] tensor and `flat` is [n, c, h * w]."""
    ranks = len(image.shape or ()), len(flat.shape or ())
    if not walk.is_dtype(image, *HALF) or ranks != (4, 3):
        return False
    (rows, channels, *sides), (flat_rows, flat_channels, pixels) = image.shape, flat.shape
    keeps_rows = rows is not None and rows == flat_rows
    keeps_pixels = walk.is_static(sides) and sides[0] * sides[1] == pixels
    return isinstance(channels, int) and channels == flat_channels and (keeps_rows or keeps_pixels)


keep_channels_last = rewriting(
    pixels_to_tokens, tokens_to_pixels, projection_of_tokens, inverse_transposes_removed
)
