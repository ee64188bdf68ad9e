"""Keeps fp32's precision in a product where the recipe turns TF32 off.

TensorRT-RTX 1.6 rounds the operands to TF32 even with that builder flag cleared. So each operand
becomes a high part that TF32 holds exactly and a low part with the rest, and `x @ w` becomes
`x_high @ w_high + x_high @ w_low + x_low @ w_high`.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.passes.workarounds.operands import is_cast_from_16_bits, may_round_to_tf32

_DROPPED_BITS = 13  # fp32 has a mantissa of 23 bits, and TF32 one of 10
_SHIFT = 2.0**_DROPPED_BITS


@rule("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
def product_split(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if not _must_keep_fp32(node, context) or len(node.inputs) < 2:
        return None
    if node.op == "Einsum" and len(node.inputs) > 2:
        raise Decline("it has more than two operands, so they may be rounded to TF32")
    left, right, *bias = node.inputs
    (left_high, *left_low), (right_high, *right_low) = _parts(left, op), _parts(right, op)
    pairs = [(low, right_high) for low in left_low] + [(left_high, low) for low in right_low]
    if not pairs:
        return None
    terms = [*pairs, (left_high, right_high, *bias)]
    return reduce(op.Add, [op.again(node, *operands)[0] for operands in terms])


@rule("Attention", "GRU", "LSTM", "RNN")
def inner_products(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if _must_keep_fp32(node, context):
        raise Decline("its products are inside the op, so they may be rounded to TF32")
    return None


def _must_keep_fp32(node: gs.Node, context: Context) -> bool:
    return not context.builder.tf32 and may_round_to_tf32(node)


def _parts(tensor: gs.Tensor, op: Formula) -> list[gs.Tensor]:
    """The high and the low part, or the tensor alone where TF32 loses nothing that counts."""
    if (values := walk.constant(tensor)) is not None:
        rest = _truncated(values - (leading := _truncated(values)))
        return [op.constant(leading), op.constant(rest)] if rest.any() else [tensor]
    if is_cast_from_16_bits(tensor) or _is_a_high_part(tensor) or _is_a_low_part(tensor):
        return [tensor]
    # The sum rounds the low bits away. A power of two keeps that true in a fused multiply-add.
    shifted = op.Mul(tensor, _SHIFT)
    high = op.Sub(op.Add(tensor, shifted), shifted)
    return [high, op.Sub(tensor, high)]


def _truncated(values: Array) -> Array:
    return (values.view(np.uint32) >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32)


def _is_a_high_part(tensor: gs.Tensor) -> bool:
    """The rule runs until nothing matches, so it must know the parts that it made."""
    difference = walk.producer(tensor, "Sub")
    if difference is None or not walk.producer(difference.inputs[0], "Add"):
        return False
    shifting = walk.producer(difference.inputs[1], "Mul")
    return shifting is not None and walk.scalar(shifting.inputs[1]) == _SHIFT


def _is_a_low_part(tensor: gs.Tensor) -> bool:
    difference = walk.producer(tensor, "Sub")
    return difference is not None and _is_a_high_part(difference.inputs[1])


avoid = rewriting(product_split, inner_products)
