"""Unpacks the weights of onnxruntime's weight-only quantized ops to floats.

The plan then gains no size or speed from the quantization.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement
from trtbuild.passes.patches.contrib_ops import contributed, summed

# The value of each 4-bit code in bitsandbytes' two formats, relative to the largest of its block.
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = np.array(
    [
        *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
    ]
)


@contributed("MatMulNBits")
def matmul_with_packed_weights(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Dequantize MatMulNBits into a float MatMul."""
    packed, scales, zeros = (walk.constant(walk.optional(node, i)) for i in range(1, 4))
    bits, rows, block = node.attrs.get("bits", 4), node.attrs["N"], node.attrs["block_size"]
    if packed is None or scales is None:
        raise Decline("the MatMulNBits has weights or scales that are not constant")
    if zeros is None and walk.optional(node, 3) is not None:
        raise Decline("the MatMulNBits has zero points that are not constant")
    if walk.optional(node, 4) is not None:
        raise Decline("the MatMulNBits has a `g_idx` input")
    if 8 % bits:
        raise Decline(f"the MatMulNBits has {bits} `bits`, which does not divide 8")

    def unpacked(values: Array) -> Array:
        return _unpacked(values.reshape(rows, -1), bits)

    scales = scales.reshape(rows, -1, 1)
    middle: Any = 1 << (bits - 1)
    if zeros is not None:
        middle = unpacked(zeros) if zeros.dtype == np.uint8 else zeros.reshape(rows, -1)
        middle = middle[:, : scales.shape[1], None]
    weights = (unpacked(packed).reshape(rows, -1, block).astype(scales.dtype) - middle) * scales
    weights = np.ascontiguousarray(weights.reshape(rows, -1)[:, : node.attrs["K"]].T)
    return summed(op, op.MatMul(node.inputs[0], weights), walk.optional(node, 5))


@contributed("MatMulBnb4")
def matmul_with_bitsandbytes_weights(node: gs.Node, op: Formula, context: Context) -> Replacement:
    packed, largest = map(walk.constant, node.inputs[1:3])
    if packed is None or largest is None:
        raise Decline("the MatMulBnb4 has weights or scales that are not constant")
    rows, columns = node.attrs["N"], node.attrs["K"]
    codes = _unpacked(packed.reshape(-1, 1), 4)[:, ::-1].ravel()  # The high bits come first.
    table = (_NF4 if node.attrs["quant_type"] else _FP4).astype(largest.dtype)
    scales = largest.repeat(node.attrs["block_size"])
    weights = (table[codes[: rows * columns]] * scales[: rows * columns]).reshape(rows, columns)
    weights = weights.T if node.attrs.get("transB", 1) else weights
    return op.MatMul(node.inputs[0], np.ascontiguousarray(weights))


@contributed("GatherBlockQuantized")
def lookup_in_a_packed_table(node: gs.Node, op: Formula, context: Context) -> Replacement:
    given = walk.optional(node, 3)
    levels, scales, zeros = map(walk.constant, (node.inputs[0], node.inputs[2], given))
    if levels is None or scales is None or (given is not None and zeros is None):
        raise Decline("the GatherBlockQuantized has a table or scales that are not constant")
    middle: Any = 0 if zeros is None else zeros
    if levels.dtype == np.uint8:
        bits = node.attrs.get("bits", 4)
        levels = _unpacked(levels, bits)
        middle = 1 << bits - 1 if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
    axis = node.attrs.get("quantize_axis", 1)
    blocks = np.arange(levels.shape[axis]) // (node.attrs.get("block_size", 128) or levels.size)
    middle = np.broadcast_to(np.asarray(middle).astype(scales.dtype), scales.shape)
    table = (levels.astype(scales.dtype) - middle.take(blocks, axis)) * scales.take(blocks, axis)
    return op.Gather(table, node.inputs[1], axis=node.attrs.get("gather_axis", 0))


def _unpacked(values: Array, bits: int) -> Array:
    """Split each byte along the last axis into numbers of `bits` bits, the lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (values[..., None] >> shifts & (1 << bits) - 1).reshape(*values.shape[:-1], -1)


RULES = (matmul_with_packed_weights, matmul_with_bitsandbytes_weights, lookup_in_a_packed_table)
