"""Rewrites bitwise ops and shifts, which TensorRT lacks, as integer arithmetic.

A negative number is handled through its complement, `~x == -1 - x`. So only non-negative numbers
are divided here, and no division overflows.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_LOGIC = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor"}


def _signed(op: Formula, tensor: gs.Tensor) -> gs.Tensor:
    """Cast an integer tensor to int32 or int64, the integer dtypes that TensorRT computes in.

    The caller casts its result back to the original dtype, which drops the extra high bits.
    """
    return op.cast(
        tensor, np.int64 if walk.is_dtype(tensor, "int64", "uint32", "uint64") else np.int32
    )


def _width(tensor: gs.Tensor) -> int:
    """Return the number of bits in a tensor's dtype, or raise `Decline` if that is unknown."""
    if (dtype := walk.dtype_of(tensor)) is None:
        raise Decline("the dtype of the input is unknown")
    return 8 * dtype.itemsize


def _complement_if(op: Formula, condition: gs.Tensor, tensor: gs.Tensor) -> gs.Tensor:
    return op.Where(condition, op.Sub(-1, tensor), tensor)


def _powers_of_two(tensor: gs.Tensor, count: int) -> Any:
    return np.left_shift(np.ones(count, walk.dtype_of(tensor)), np.arange(count, dtype=np.int8))


@rule("BitwiseNot")
def bitwise_not_as_a_difference(node: gs.Node, op: Formula, context: Context) -> Replacement:
    _width(node.inputs[0])
    return op.cast(op.Sub(-1, _signed(op, node.inputs[0])), walk.dtype_of(node.inputs[0]))


@rule("BitwiseAnd")
def low_bits_as_a_remainder(node: gs.Node, op: Formula, context: Context) -> Replacement:
    for tensor, mask in (node.inputs, node.inputs[::-1]):
        bits = walk.scalar(mask)
        if bits is not None and 0 <= bits < 1 << 30 and not bits & (bits + 1):
            modulus = op.Add(_signed(op, mask), 1)
            return op.cast(op.Mod(_signed(op, tensor), modulus), walk.dtype_of(mask))
    return None


@rule(*_LOGIC)
def bitwise_op_bit_by_bit(node: gs.Node, op: Formula, context: Context) -> Replacement:
    left, right = (_signed(op, tensor) for tensor in node.inputs)
    width = _width(node.inputs[0])
    powers = np.maximum(_powers_of_two(left, width), 0)  # The sign bit is handled separately.

    def sign_and_bits(tensor: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
        negative = op.Less(tensor, 0)
        shifted = op.Div(op.Unsqueeze(_complement_if(op, negative, tensor), [-1]), powers.clip(1))
        return negative, op.Xor(op.Equal(op.Mod(shifted, 2), 1), op.Unsqueeze(negative, [-1]))

    pairs = zip(sign_and_bits(left), sign_and_bits(right), strict=True)
    negative, bits = (op.node(_LOGIC[node.op], *pair) for pair in pairs)
    set_bits = op.Where(op.Xor(bits, op.Unsqueeze(negative, [-1])), powers, 0)
    while width := width // 2:  # Sum pairwise, as ReduceSum uses floats and loses low bits.
        set_bits = op.Add(op.slice(set_bits, -1, 0, width), op.slice(set_bits, -1, width))
    magnitude = op.Squeeze(set_bits, [-1])
    return op.cast(_complement_if(op, negative, magnitude), walk.dtype_of(node.inputs[0]))


@rule("BitShift")
def shift_as_a_product_or_quotient(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, amount = (_signed(op, tensor) for tensor in node.inputs)
    width, dtype = _width(node.inputs[0]), walk.dtype_of(node.inputs[0])
    amount = op.Where(op.Less(amount, 0), width, op.Min(amount, width))
    factors = np.pad(_powers_of_two(tensor, width), (0, 1))  # A shift by `width` or more gives 0.
    if node.attrs["direction"] == "LEFT":
        return op.cast(op.Mul(tensor, op.Gather(factors, amount)), dtype)
    divisor, negative = op.Gather(factors, amount), op.Less(tensor, 0)
    quotient = op.Div(_complement_if(op, negative, tensor), op.Max(divisor, 1))
    shifted = _complement_if(op, negative, op.Where(op.Greater(divisor, 0), quotient, 0))
    if dtype == np.uint64:  # The top bit is not a sign here, so clear the ones shifted in.
        shifted = op.Add(shifted, op.Where(negative, op.Gather(factors[::-1].copy(), amount), 0))
    return op.cast(shifted, dtype)


patch = rewriting(
    bitwise_not_as_a_difference,
    low_bits_as_a_remainder,
    bitwise_op_bit_by_bit,
    shift_as_a_product_or_quotient,
)
