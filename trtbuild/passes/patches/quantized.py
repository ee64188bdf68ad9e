"""Rewrites quantized ops into the only form that TensorRT has: symmetric Q/DQ around float ops.

Anything else is computed in floats, including the rounding, so the results stay the same.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_EXACT_IN_FLOAT32, _LARGEST_LEVEL = 1 << 24, 255


@rule("DynamicQuantizeLinear")
def dynamic_quantization_in_floats(node: gs.Node, op: Formula, context: Context) -> Replacement:
    (tensor,) = node.inputs
    low = op.Min(op.ReduceMin(tensor, keepdims=0), 0.0)
    high = op.Max(op.ReduceMax(tensor, keepdims=0), 0.0)
    scale = op.Where(op.Greater(high, low), op.Div(op.Sub(high, low), 255.0), 1.0)
    zero = op.Clip(op.Round(op.Div(op.Neg(low), scale)), 0.0, 255.0)
    levels = op.Clip(op.Add(op.Round(op.Div(tensor, scale)), zero), 0.0, 255.0)
    return op.cast(levels, np.uint8), scale, op.cast(zero, np.uint8)


@rule("ConvInteger", "MatMulInteger")
def integer_matmul_in_floats(node: gs.Node, op: Formula, context: Context) -> Replacement:
    left, right = (
        _levels(op, node.inputs[i], walk.optional(node, 2 + i), axis)
        for i, axis in enumerate(_channel_axes(node))
    )

    def times_right(operand: gs.Tensor) -> gs.Tensor:
        result = op.node(node.op.removesuffix("Integer"), operand, right, **node.attrs)
        return op.cast(op.Round(result), np.int32)

    if _ends_as_a_float(node.outputs[0]):
        return times_right(left)
    # float32 is exact only up to 2^24, so a long sum processes `left` a few bits at a time.
    if node.op == "ConvInteger":
        depth = math.prod(context.largest(node.inputs[1])[1:])
    else:
        depth = context.largest(node.inputs[0])[-1]
    bits = (_EXACT_IN_FLOAT32 // (_LARGEST_LEVEL * max(depth, 1))).bit_length() - 1
    if bits < 1:
        raise Decline(f"float32 cannot sum the {depth:,} terms of this integer matmul exactly")
    parts = []
    for shift in range(0, 8 - bits, bits):
        rest = op.Floor(op.Mul(left, 0.5**bits))
        parts.append(op.Mul(times_right(op.Sub(left, op.Mul(rest, 1 << bits))), 1 << shift))
        left = rest
    top = times_right(left)
    return reduce(op.Add, parts, op.Mul(top, 1 << (bits * len(parts)))) if parts else top


def _ends_as_a_float(tensor: gs.Tensor) -> bool:
    """Return whether the model converts this integer to a float, as dynamic quantization does."""
    return bool(tensor.outputs) and all(
        walk.is_float(user.outputs[0]) or (user.op == "Add" and _ends_as_a_float(user.outputs[0]))
        for user in tensor.outputs
    )


@rule("QLinearConv", "QLinearMatMul")
def quantized_matmul_or_conv_as_qdq(node: gs.Node, op: Formula, context: Context) -> Replacement:
    inputs, axes = node.inputs, _channel_axes(node)
    operands = [_dequantized(op, inputs[3 * i : 3 * i + 3], axis) for i, axis in enumerate(axes)]
    if (bias := walk.optional(node, 8)) is not None:
        operands.append(op.Mul(op.cast(bias, np.float32), op.Mul(inputs[1], inputs[4])))
    product = op.node(node.op.removeprefix("QLinear"), *operands, **node.attrs)
    return op.QuantizeLinear(product, op.cast(inputs[6], np.float32), inputs[7])


def _channel_axes(node: gs.Node) -> tuple[int, int]:
    """Return the axis of the per-channel scales for both inputs of a quantized conv or matmul."""
    return (1, 0) if "Conv" in node.op else (-2, -1)


def _dequantized(op: Formula, operand: list[gs.Tensor], axis: int) -> gs.Tensor:
    levels, scale, zero = operand
    scale = op.cast(scale, np.float32)
    if len(scale.shape or ()) > 1:  # A scale with several axes already broadcasts.
        return op.Mul(_levels(op, levels, zero, axis), scale)
    return op.DequantizeLinear(levels, scale, zero, axis=axis)


def _levels(
    op: Formula, tensor: gs.Tensor, zero: gs.Tensor | None, axis: int, block: int = 0
) -> gs.Tensor:
    """Return the quantized integers as floats, minus their zero point."""
    levels = op.cast(tensor, np.float32)
    if zero is None:
        return levels
    return op.Sub(levels, _spread(op, op.cast(zero, np.float32), tensor, axis, block))


def _spread(
    op: Formula, values: gs.Tensor, tensor: gs.Tensor, axis: int, block: int = 0
) -> gs.Tensor:
    """Reshape a scale or a zero point so that it broadcasts against `tensor`."""
    if block:
        return op.Gather(values, op.Div(op.arange(op.size(tensor, axis)), block), axis=axis)
    if list(values.shape or ()) == [1]:
        return op.reshape(values)
    if len(values.shape or ()) != 1:
        return values
    if tensor.shape is None:
        raise Decline("the rank of the quantized tensor is unknown")
    return op.along(values, axis, len(tensor.shape))


@rule("DequantizeLinear")
def centred_uint8_as_int8(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Convert uint8 Q/DQ with zero point 128 to the equivalent int8 with zero point 0.

    TensorRT has quantized kernels only for the latter.
    """
    levels, scale = node.inputs[:2]
    if not _is_centred(node):
        return None
    zero = np.zeros(node.inputs[2].shape, np.int8)
    if isinstance(levels, gs.Constant):
        return op.clone(node, (levels.values ^ 128).view(np.int8), scale, zero)
    producer = walk.producer(levels, "QuantizeLinear")
    if producer is None or not _is_centred(producer):
        return None
    signed_zero = np.zeros(producer.inputs[2].shape, np.int8)
    (signed,) = op.clone(producer, *producer.inputs[:2], signed_zero, output_dtype=None)
    return op.clone(node, signed, scale, zero)


def _is_centred(node: gs.Node) -> bool:
    zero = walk.constant(walk.optional(node, 2))
    return zero is not None and zero.dtype == np.uint8 and bool((zero == 128).all())


@rule("QuantizeLinear")
def quantization_in_floats(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, scale = node.inputs[:2]
    zero, dtype = walk.optional(node, 2), walk.dtype_of(node.outputs[0])
    if dtype is None or _is_native(node, dtype, context):
        return None
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
    return quantized_in_floats(op, tensor, scale, zero, dtype, axis, block)


def quantized_in_floats(
    op: Formula,
    tensor: gs.Tensor,
    scale: gs.Tensor,
    zero: gs.Tensor | None,
    dtype: Any,
    axis: int,
    block: int = 0,
) -> gs.Tensor:
    """Compute what QuantizeLinear does with float ops, and cast the result to `dtype`."""
    layout = tensor, axis, block
    ratio = op.Div(op.cast(tensor, np.float32), _spread(op, op.cast(scale, np.float32), *layout))
    levels = op.Round(ratio)
    if zero is not None:
        levels = op.Add(levels, _spread(op, op.cast(zero, np.float32), *layout))
    limits = ml_dtypes.iinfo(dtype)
    return op.cast(op.Clip(levels, float(limits.min), float(limits.max)), dtype)


@rule("DequantizeLinear")
def dequantization_in_floats(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, scale = node.inputs[:2]
    zero, dtype = walk.optional(node, 2), walk.dtype_of(tensor)
    is_computed = walk.producer(tensor) and not walk.producer(tensor, "QuantizeLinear")
    is_computed_int8 = is_computed and dtype == np.int8
    if dtype is None or (_is_native(node, dtype, context) and not is_computed_int8):
        return None
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
    values = dequantized_in_floats(op, tensor, scale, zero, axis, block)
    return op.cast(values, walk.dtype_of(node.outputs[0]) or np.float32)


def dequantized_in_floats(
    op: Formula,
    tensor: gs.Tensor,
    scale: gs.Tensor,
    zero: gs.Tensor | None,
    axis: int,
    block: int = 0,
) -> gs.Tensor:
    """Compute what DequantizeLinear does with float32 ops."""
    levels = _levels(op, tensor, zero, axis, block)
    return op.Mul(levels, _spread(op, op.cast(scale, np.float32), tensor, axis, block))


def _is_native(node: gs.Node, dtype: Any, context: Context) -> bool:
    if "float" in dtype.name:  # fp8 and fp4 have no zero point, and cannot be rewritten.
        return True
    zero = walk.optional(node, 2)
    if zero is not None and (not isinstance(zero, gs.Constant) or zero.values.any()):
        return False
    if dtype.name == "int4":
        return context.target.has("strong_typing")
    is_paired = node.op != "QuantizeLinear" or all(
        u.op == "DequantizeLinear" for u in node.outputs[0].outputs
    )
    return (
        dtype == np.int8
        and is_paired
        and isinstance(node.inputs[1], gs.Constant)
        and not node.attrs.get("block_size")
    )


@rule("Cast")
def round_trip_through_integers(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Remove a cast to an integer dtype and back, if the values are whole and already in range."""
    inner = walk.producer(node.inputs[0], "Cast")
    clip = inner and walk.producer(inner.inputs[0], "Clip")
    dtype = walk.dtype_of(node.inputs[0])
    if not clip or not _is_whole(clip.inputs[0]) or "int" not in str(dtype):
        return None
    limits = ml_dtypes.iinfo(dtype)
    if [walk.scalar(bound) for bound in clip.inputs[1:]] != [limits.min, limits.max]:
        return None
    return op.cast(clip.outputs[0], walk.dtype_of(node.outputs[0]))


def _is_whole(tensor: gs.Tensor) -> bool:
    if (values := walk.constant(tensor)) is not None:
        return bool((values % 1 == 0).all())
    producer = walk.producer(tensor, "Add", "Clip")
    return (
        all(map(_is_whole, producer.inputs)) if producer else bool(walk.producer(tensor, "Round"))
    )


def patch(graph: gs.Graph, context: Context) -> None:
    rewriting(
        dynamic_quantization_in_floats,
        integer_matmul_in_floats,
        quantized_matmul_or_conv_as_qdq,
        centred_uint8_as_int8,
    )(graph, context)
    in_floats = quantization_in_floats, dequantization_in_floats, round_trip_through_integers
    rewriting(*in_floats)(graph, context)
