"""Rewrites convolutions whose channel counts would leave the tensor cores mostly idle."""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import END, Formula
from trtbuild.graph.groups import merged_groups
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.speed.convolutions import Convolution

_ALIGNMENT = 8
_TILE = 32  # A tensor core computes this many filters in the time of one.
_NARROW_GROUP, _MOST_DENSE_CHANNELS = 4, 128


@rule("Conv")
def concatenated_channels_aligned(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Pad a concatenation, such as features and a two-channel flow, to a multiple of 8 channels."""
    conv, data = Convolution.of(node), node.inputs[0]
    if conv is None or conv.groups > 1 or conv.kernel.max() == 1:
        return None
    channels = conv.weight.shape[1]
    if (
        not walk.producer(data, "Concat")
        or channels < _TILE
        or not (spare := -channels % _ALIGNMENT)
    ):
        return None
    weight = np.pad(conv.weight, [(0, 0), (0, spare), *[(0, 0)] * len(conv.kernel)])
    return op.clone(node, op.pad(data, {1: (0, spare)}), weight, *node.inputs[2:])


@rule("Conv")
def few_filters_as_a_matmul(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Compute a convolution with few filters, such as one that outputs RGB, as a matmul.

    The matmul gives one term for each kernel position. The terms are then shifted and added up.
    """
    conv = Convolution.of(node)
    if conv is None or conv.weight.ndim != 4 or conv.groups > 1 or conv.is_dilated:
        return None
    (filters, channels), taps = conv.weight.shape[:2], conv.kernel.prod()
    if conv.strides.max() > 1 or taps == 1 or filters * taps > _TILE or channels < _TILE:
        return None
    weight = conv.weight.transpose(1, 2, 3, 0).reshape(channels, -1)
    weight = np.pad(weight, [(0, 0), (0, -weight.shape[1] % _ALIGNMENT)])
    widths = dict(enumerate(zip(conv.before.tolist(), conv.after.tolist(), strict=True), start=1))
    products = op.pad(op.MatMul(op.moveaxis(node.inputs[0], 1, -1), weight), widths)
    terms = []
    for tap, start in enumerate(np.ndindex(*conv.kernel)):
        ends = [int(each) or END for each in start + (1 - conv.kernel)]
        terms.append(
            op.Slice(products, [*start, tap * filters], [*ends, (tap + 1) * filters], [1, 2, 3])
        )
    total = reduce(op.Add, [op.cast(each, np.float32) for each in terms])
    total = total if conv.bias is None else op.Add(total, conv.bias.astype(np.float32))
    return op.moveaxis(op.cast(total, conv.weight.dtype), -1, 1)


@rule("Conv")
def narrow_groups_as_one(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Give a ResNeXt's first grouped convolutions a dense weight, with zeros between the groups."""
    conv = Convolution.of(node)
    if conv is None or conv.groups == 1 or conv.weight.ndim != 4:
        return None
    filters, width = conv.weight.shape[:2]
    channels = max(filters, width * conv.groups)
    if not 1 < width <= _NARROW_GROUP or not _TILE <= channels <= _MOST_DENSE_CHANNELS:
        return None
    weight = merged_groups(conv.weight, conv.groups, conv.groups)
    return op.clone(node, node.inputs[0], weight, *node.inputs[2:], group=None)


fit = rewriting(concatenated_channels_aligned, few_filters_as_a_matmul, narrow_groups_as_one)
