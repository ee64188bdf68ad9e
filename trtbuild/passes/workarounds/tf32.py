"""Protects fp32 matmuls and convolutions from TF32 rounding, where that rounding is unwanted."""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.tf32 import DROPPED_BITS, PRODUCTS, is_cast_from_16_bits, may_round_to_tf32
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_SHIFT = 2.0**DROPPED_BITS


@rule(*PRODUCTS)
def matmul_split_in_three(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Emulate an fp32 matmul or convolution with three TF32 ones, if `builder.tf32` is off.

    TensorRT-RTX 1.6 uses TF32 even when that option is off. So each operand is split into a high
    part that TF32 holds exactly and a low part with the rest, and `x @ w` becomes
    `x_high @ w_high + x_high @ w_low + x_low @ w_high`.
    """
    if not _must_keep_fp32(node, context) or len(node.inputs) < 2:
        return None
    if node.op == "Einsum" and len(node.inputs) > 2:
        raise Decline(
            "an Einsum with more than two operands cannot be rewritten, so it may run in TF32"
        )
    left, right, *bias = node.inputs
    (left_high, *left_low), (right_high, *right_low) = _parts(left, op), _parts(right, op)
    pairs = [(low, right_high) for low in left_low] + [(left_high, low) for low in right_low]
    if not pairs:
        return None
    terms = [*pairs, (left_high, right_high, *bias)]
    return reduce(op.Add, [op.clone(node, *operands)[0] for operands in terms])


@rule("Attention", "GRU", "LSTM", "RNN")
def matmuls_inside_an_op(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if _must_keep_fp32(node, context):
        raise Decline("the matmuls inside the op cannot be rewritten, so they may run in TF32")
    return None


def _must_keep_fp32(node: gs.Node, context: Context) -> bool:
    return not context.builder.tf32 and may_round_to_tf32(node)


def _parts(tensor: gs.Tensor, op: Formula) -> list[gs.Tensor]:
    """Split an fp32 tensor into [high, low], where `high` fits TF32 and `low` is the remainder.

    Return [tensor] if rounding it to TF32 loses little or nothing, as after a cast from fp16.
    """
    if (values := walk.constant(tensor)) is not None:
        rest = _truncated(values - (leading := _truncated(values)))
        return [op.constant(leading), op.constant(rest)] if rest.any() else [tensor]
    if is_cast_from_16_bits(tensor) or _is_a_high_part(tensor) or _is_a_low_part(tensor):
        return [tensor]
    # The Add rounds off the low bits. A power of two keeps this exact in a fused multiply-add.
    shifted = op.Mul(tensor, _SHIFT)
    high = op.Sub(op.Add(tensor, shifted), shifted)
    return [high, op.Sub(tensor, high)]


def _truncated(values: Array) -> Array:
    return (values.view(np.uint32) >> DROPPED_BITS << DROPPED_BITS).view(np.float32)


def _is_a_high_part(tensor: gs.Tensor) -> bool:
    """Return whether a tensor is the TF32-exact part of an earlier split by `_parts`.

    Such a tensor must not be split again.
    """
    difference = walk.producer(tensor, "Sub")
    if difference is None or not walk.producer(difference.inputs[0], "Add"):
        return False
    shifting = walk.producer(difference.inputs[1], "Mul")
    return shifting is not None and walk.scalar(shifting.inputs[1]) == _SHIFT


def _is_a_low_part(tensor: gs.Tensor) -> bool:
    difference = walk.producer(tensor, "Sub")
    return difference is not None and _is_a_high_part(difference.inputs[1])


split_matmuls = rewriting(matmul_split_in_three, matmuls_inside_an_op)


@rule("MatMul")
def outer_product(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Turn a MatMul with an inner size of 1 into a Mul, which is not rounded to TF32.

    TF32 holds integers only up to 2048, and rotary embeddings multiply positions in this way.
    """
    column, row = (list(tensor.shape or ()) for tensor in node.inputs)
    is_outer = min(len(column), len(row)) > 1 and 1 in (column[-1], row[-2])
    return op.Mul(*node.inputs) if is_outer and may_round_to_tf32(node) else None


replace_outer_products = rewriting(outer_product)
