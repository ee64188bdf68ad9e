"""Rewrites DFT and STFT as matmuls with the Fourier basis."""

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
    require_affordable,
    require_constant,
    rewriting,
    rule,
)


@rule("STFT")
def stft_as_frames(node: gs.Node, op: Formula, context: Context) -> Replacement:
    signal, step, window = node.inputs[0], node.inputs[1], walk.optional(node, 2)
    if (given := walk.optional(node, 3)) is not None:
        length = _vector(op, given)
    else:
        length = op.size(signal, 1) if window is None else op.size(window, 0)
    if context.rank(signal) == 2:  # torch exports a real signal without the last axis.
        signal = op.Unsqueeze(signal, [2])
    step = _vector(op, step)
    count = op.Add(op.Div(op.Sub(op.size(signal, 1), length), step), 1)
    starts = op.Unsqueeze(op.Mul(op.arange(count), step), [1])
    frames = op.Gather(signal, op.Add(starts, op.arange(length)), axis=1)
    if window is not None:
        frames = op.Mul(frames, op.Unsqueeze(window, [1]))
    onesided = node.attrs.get("onesided", 1)
    if op.graph.opset < 20:
        return op.DFT(frames, axis=2, onesided=onesided)
    return op.DFT(frames, onesided=onesided)


@rule("DFT")
def dft_as_a_matmul(node: gs.Node, op: Formula, context: Context) -> Replacement:
    signal = node.inputs[0]
    inverse, onesided = node.attrs.get("inverse"), node.attrs.get("onesided")
    *shape, parts = context.shape(signal)
    if not isinstance(parts, int):
        raise Decline("whether the input is real or complex is decided at run time")
    axis = node.attrs.get("axis", 1 if op.graph.opset < 20 else -2)
    if (given := walk.optional(node, 2)) is not None:
        (axis,) = require_constant(given, "axis")
    axis %= len(shape) + 1
    require_affordable(4 * context.largest(signal)[axis] * context.largest(node.outputs[0])[axis])

    gives_real, size = inverse and onesided, op.size(signal, axis)
    length = op.Mul(op.Sub(size, 1), 2) if gives_real else size
    if (given := walk.optional(node, 1)) is not None:
        length = _vector(op, given)
    half = op.Add(op.Div(length, 2), 1)
    read, written = half if gives_real else length, half if onesided and not inverse else length
    if given is not None:  # Crop a longer signal. A shorter one needs no zero padding.
        read = op.Min(size, read)
        signal = op.slice(signal, axis, 0, read)

    rows = op.Unsqueeze(op.arange(read), [1])
    turns = op.cast(op.Mod(op.Mul(rows, op.arange(written)), length), np.float32)
    count = op.cast(length, np.float32)
    angle = op.Mul(op.Div(turns, count), 2 * math.pi if inverse else -2 * math.pi)
    cos, sin = op.Cos(angle), op.Sin(angle)
    if inverse:
        weight = op.Reciprocal(count)
        if gives_real:  # Each bin but DC and Nyquist also counts for its mirror image.
            is_single = op.Equal(op.Mod(op.Mul(rows, 2), length), 0)
            weight = op.Where(is_single, weight, op.Mul(weight, 2.0))
        cos, sin = op.Mul(cos, weight), op.Mul(sin, weight)
    kept = 1 if gives_real else 2
    blocks = [op.stack(pair[:kept], 2) for pair in ([cos, sin], [op.Neg(sin), cos])[:parts]]
    basis = op.reshape(op.stack(blocks, 1), op.Mul(read, parts), op.Mul(written, kept))

    moved = op.moveaxis(signal, axis, -2)
    others = op.sizes(moved)[:-2]
    flat = op.reshape(moved, -1, op.Mul(read, parts))
    spectrum = op.MatMul(flat, op.cast(basis, walk.dtype_of(signal)))
    return op.moveaxis(op.reshape(spectrum, *others, written, kept), -2, axis)


def _vector(op: Formula, scalar: gs.Tensor) -> gs.Tensor:
    return op.reshape(op.cast(scalar, np.int64), 1)


patch = rewriting(stft_as_frames, dft_as_a_matmul)
