"""Replaces onnxruntime's quantized `com.microsoft` ops with standard ONNX ops.

Most become a float op between DequantizeLinear and QuantizeLinear. The `quantized` pass then turns
those into a form that TensorRT has.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement
from trtbuild.passes.patches import quantized
from trtbuild.passes.patches.contrib_ops import contributed, summed

_POOLS = ("QLinearAveragePool", "QLinearGlobalAveragePool")


@contributed("QuantizeLinear", "DequantizeLinear")
def contrib_qdq(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Replace onnxruntime's own Q/DQ ops, which add 4-bit and 16-bit types before opset 21."""
    tensor, scale, zero = _inputs(node, 3)
    axis = node.attrs.get("axis", 1)
    if node.op == "DequantizeLinear":
        if walk.is_dtype(tensor, "int4", "uint4") and isinstance(tensor, gs.Constant):
            tensor, zero = op.cast(tensor, np.int8), zero and op.cast(zero, np.int8)
        if walk.is_dtype(tensor, np.int8, np.uint8) and walk.is_dtype(scale, np.float32):
            return op.DequantizeLinear(tensor, scale, zero, axis=axis)
        values = quantized.dequantized_in_floats(op, tensor, scale, zero, axis)
        return op.cast(values, walk.dtype_of(scale))
    dtype: Any = np.uint8 if zero is None else walk.dtype_of(zero)
    if dtype in (np.int8, np.uint8) and walk.is_dtype(scale, np.float32):
        return op.QuantizeLinear(tensor, scale, zero, axis=axis)
    if np.dtype(dtype).kind not in "iu":
        raise Decline(f"the node quantizes an activation to {dtype}, which TensorRT cannot hold")
    return quantized.quantized_in_floats(op, tensor, scale, zero, dtype, axis)


@contributed("QLinearAdd", "QLinearMul")
def quantized_binary_op(node: gs.Node, op: Formula, context: Context) -> Replacement:
    inputs = _inputs(node, 8)
    operands = op.DequantizeLinear(*inputs[:3]), op.DequantizeLinear(*inputs[3:6])
    result = op.node(node.op.removeprefix("QLinear"), *operands)
    return _requantized(op, result, *inputs[6:], like=inputs[0])


@contributed(*_POOLS, "QLinearLeakyRelu", "QLinearReduceMean", "QLinearSigmoid")
def quantized_unary_op(node: gs.Node, op: Formula, context: Context) -> Replacement:
    inputs, attrs = _inputs(node, 5), dict(node.attrs)
    values = op.DequantizeLinear(*inputs[:3])
    if is_channels_last := attrs.pop("channels_last", 0):
        values = _channels_first(op, values, context.rank(inputs[0]))
    result = op.node(node.op.removeprefix("QLinear"), values, **attrs)
    if is_channels_last:
        result = _channels_last(op, result, context.rank(inputs[0]))
    return _requantized(op, result, *inputs[3:], like=inputs[0])


@contributed("QLinearSoftmax")
def quantized_softmax(node: gs.Node, op: Formula, context: Context) -> Replacement:
    inputs = _inputs(node, 5)
    values = op.DequantizeLinear(*inputs[:3])
    if node.attrs["opset"] >= 13:
        result = op.Softmax(values, axis=node.attrs.get("axis", -1))
    else:  # The older Softmax normalizes over `axis` and all later axes together.
        rows = op.Flatten(values, axis=node.attrs.get("axis", -1))
        result = op.Reshape(op.Softmax(rows, axis=1), op.Shape(values))
    # onnxruntime multiplies by a whole number of levels, in place of dividing by the scale.
    scale = op.Reciprocal(op.Floor(op.Reciprocal(inputs[3])))
    return _requantized(op, result, scale, inputs[4], like=inputs[0])


@contributed("QLinearConcat")
def quantized_concat(node: gs.Node, op: Formula, context: Context) -> Replacement:
    inputs = _inputs(node, len(node.inputs))
    parts = [op.DequantizeLinear(*inputs[i : i + 3]) for i in range(2, len(inputs), 3)]
    return _requantized(op, op.Concat(*parts, axis=node.attrs["axis"]), *inputs[:2], like=inputs[2])


@contributed("QLinearWhere")
def quantized_where(node: gs.Node, op: Formula, context: Context) -> Replacement:
    condition, *inputs = _inputs(node, 9)
    choices = op.DequantizeLinear(*inputs[:3]), op.DequantizeLinear(*inputs[3:6])
    return _requantized(op, op.Where(condition, *choices), *inputs[6:], like=inputs[0])


@contributed("QLinearConv", "NhwcMaxPool")
def channels_last_op(node: gs.Node, op: Formula, context: Context) -> Replacement:
    attrs, (image, *others) = dict(node.attrs), node.inputs
    kind = node.op.removeprefix("Nhwc")
    if not attrs.pop("channels_last", node.op != kind):
        return op.node(kind, *node.inputs, **attrs)
    rank = context.rank(image)
    result = op.node(kind, _channels_first(op, image, rank), *others, **attrs)
    return _channels_last(op, result, rank)


@contributed("QGemm")
def quantized_gemm(node: gs.Node, op: Formula, context: Context) -> Replacement:
    inputs = _inputs(node, 9)
    bias, scale, zero = inputs[6:]
    left = op.DequantizeLinear(*inputs[:3])
    right = op.DequantizeLinear(*inputs[3:6], axis=0 if node.attrs.get("transB") else 1)
    if bias is not None:  # The bias is added to the integer sums, so `alpha` scales it too.
        step = op.Mul(op.Mul(inputs[1], inputs[4]), node.attrs.get("alpha", 1.0))
        bias = op.Mul(op.cast(bias, np.float32), step)
    result = op.Gemm(left, right, bias, **node.attrs)
    return result if scale is None else _requantized(op, result, scale, zero, like=inputs[0])


@contributed("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
def integer_matmul_with_a_float_result(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if node.op == "DynamicQuantizeMatMul":
        values, right, right_scale, right_zero, bias = _inputs(node, 5)
        left, left_scale, left_zero = op.DynamicQuantizeLinear(values, outputs=3)
    else:
        left, right, left_scale, right_scale, left_zero, right_zero, bias = _inputs(node, 7)
    sums = op.cast(op.MatMulInteger(left, right, left_zero, right_zero), np.float32)
    scale = op.cast(op.Mul(left_scale, right_scale), np.float32)
    return summed(op, op.cast(op.Mul(sums, scale), walk.dtype_of(right_scale)), bias)


@contributed("MatMulInteger16")
def matmul_of_16_bit_integers(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return op.MatMul(*(op.cast(each, np.int32) for each in node.inputs))


@contributed("DynamicQuantizeLSTM")
def quantized_lstm_in_floats(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Replace DynamicQuantizeLSTM with a float LSTM whose weights and input are rounded alike.

    The hidden state is not quantized at each time step, since TensorRT's LSTM cannot do that.
    """
    sequence, weights, recurrence, *others = _inputs(node, 12)

    def dequantized(levels: gs.Tensor, scale: gs.Tensor, zero: gs.Tensor) -> gs.Tensor:
        # The op stores [directions, inputs, gates], with a scale for each direction or each gate.
        scale, zero = (op.Reshape(op.cast(each, np.float32), [0, -1, 1]) for each in (scale, zero))
        levels = op.cast(op.Transpose(levels, perm=[0, 2, 1]), np.float32)
        return op.Mul(op.Sub(levels, zero), scale)

    rounded = op.DequantizeLinear(*op.DynamicQuantizeLinear(sequence, outputs=3))
    matrices = dequantized(weights, *others[5:7]), dequantized(recurrence, *others[7:])
    operands = _without_trailing_gaps([rounded, *matrices, *others[:5]])
    return op.LSTM(*operands, outputs=len(node.outputs), **node.attrs)


@contributed("QAttention")
def quantized_attention(node: gs.Node, op: Formula, context: Context) -> Replacement:
    x, weights, bias, x_scale, scale, mask, x_zero, zero, past = _inputs(node, 9)
    x, weights = (
        op.cast(quantized.dequantized_in_floats(op, *operand, -1), walk.dtype_of(bias))
        for operand in ((x, x_scale, x_zero), (weights, scale, zero))
    )
    return _float_op(op, node, "Attention", x, weights, bias, mask, past)


@contributed("QEmbedLayerNormalization")
def quantized_embeddings(node: gs.Node, op: Formula, context: Context) -> Replacement:
    inputs = _inputs(node, 18)
    weights = [
        levels and quantized.dequantized_in_floats(op, levels, scale, zero, 0)
        for levels, scale, zero in zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True)
    ]
    return _float_op(op, node, "EmbedLayerNormalization", *inputs[:2], *weights, inputs[7])


def _float_op(op: Formula, node: gs.Node, kind: str, *operands: gs.Tensor | None) -> Replacement:
    """Add `kind`, the float `com.microsoft` op that corresponds to the quantized `node`.

    Another rewrite rule then expands it to standard ONNX ops.
    """
    count = 1 + max(index for index, each in enumerate(node.outputs) if each.name)
    operands = _without_trailing_gaps(operands)
    return op.node(kind, *operands, outputs=count, domain=node.domain, **node.attrs)


def _inputs(node: gs.Node, count: int) -> list[Any]:
    """Return a node's first `count` inputs, with None for each that is omitted."""
    return [walk.optional(node, index) for index in range(count)]


def _without_trailing_gaps(operands: Sequence[Any]) -> Any:
    return operands[: 1 + max(index for index, each in enumerate(operands) if each is not None)]


def _requantized(
    op: Formula, values: gs.Tensor, scale: Any, zero: Any = None, *, like: gs.Tensor
) -> gs.Tensor:
    """Quantize an op's result. With no zero point, it gets the dtype of the op's input `like`."""
    return op.QuantizeLinear(values, scale, op.like(like, 0) if zero is None else zero)


def _channels_first(op: Formula, tensor: gs.Tensor, rank: int) -> gs.Tensor:
    return op.Transpose(tensor, perm=[0, rank - 1, *range(1, rank - 1)])


def _channels_last(op: Formula, tensor: gs.Tensor, rank: int) -> gs.Tensor:
    return op.Transpose(tensor, perm=[0, *range(2, rank), 1])


RULES = (
    contrib_qdq,
    quantized_binary_op,
    quantized_unary_op,
    quantized_softmax,
    quantized_concat,
    quantized_where,
    channels_last_op,
    quantized_gemm,
    integer_matmul_with_a_float_result,
    matmul_of_16_bit_integers,
    quantized_lstm_in_floats,
    quantized_attention,
    quantized_embeddings,
)
