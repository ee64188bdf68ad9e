"""Computes a grouped 1-D convolution with a long kernel as a batched matmul, on the tensor cores.

Speech encoders have one as their position embedding, and it can take half of their run time.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, require_affordable, rewriting, rule
from trtbuild.passes.speed.convolutions import Convolution

_FEWEST_TAPS = 64  # TensorRT has a faster kernel of its own for 19 taps, and none for 128.
_FEWEST_CHANNELS = 16  # A narrower group would leave most of a tensor core's tile empty.
_MOST_ELEMENTS = 2**30  # The copies of the input then take 2 GiB in fp16.


@rule("Conv")
def long_kernel_as_a_matmul(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Cut the kernel into pieces, apply all of them to each short window, and add them up shifted.

    Whole windows would copy the input once for each tap. This copies it about sqrt(taps) times.
    """
    conv = Convolution.of(node)
    if conv is None or conv.weight.ndim != 3 or conv.groups == 1 or conv.is_dilated:
        return None
    filters, width, taps = conv.weight.shape
    if conv.strides[0] > 1 or taps < _FEWEST_TAPS or width < _FEWEST_CHANNELS:
        return None
    groups, window = conv.groups, 1 << math.ceil(math.log2(taps) / 2)
    pieces, signal = math.ceil(taps / window), node.inputs[0]
    rows, channels, longest = context.largest(signal)
    require_affordable(rows * (longest + taps) * max(channels, filters) * window, _MOST_ELEMENTS)

    spare = pieces * window - taps
    weight = np.pad(conv.weight, [(0, 0), (0, 0), (0, spare)])
    weight = weight.reshape(groups, -1, width, pieces, window).transpose(0, 4, 2, 3, 1)
    by_group = op.Transpose(op.reshape(signal, 0, groups, width, -1), perm=[1, 0, 3, 2])
    padded = op.pad(by_group, {2: (int(conv.before[0]), int(conv.after[0]) + spare)})
    length = op.Add(op.size(signal, 2), int(conv.before[0] + conv.after[0]) - taps + 1)
    count = op.Add(length, (pieces - 1) * window)
    windows = op.Gather(padded, op.Add(op.along(op.arange(count), 0, 2), np.arange(window)), axis=2)
    products = op.MatMul(
        op.reshape(windows, groups, -1, window * width), weight.reshape(groups, window * width, -1)
    )
    products = op.reshape(products, groups, -1, op.Mul(count, pieces), filters // groups)
    shifts = np.arange(pieces) * (window * pieces + 1)
    places = op.Add(op.along(op.Mul(op.arange(length), pieces), 0, 2), shifts)
    sums = op.ReduceSum(op.Gather(products, places, axis=2), axes=[3], keepdims=0)
    result = op.reshape(op.Transpose(sums, perm=[1, 0, 3, 2]), 0, filters, -1)
    return result if conv.bias is None else op.Add(result, conv.bias[:, None])


multiply = rewriting(long_kernel_as_a_matmul)
