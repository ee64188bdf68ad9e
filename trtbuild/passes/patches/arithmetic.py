"""Rewrites the arithmetic ops that TensorRT lacks, either entirely or for some dtypes."""

from __future__ import annotations

import itertools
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

_SERIES_BELOW = 0.125  # Below this, 8 Taylor terms are accurate to float32 precision.
_LARGEST_DETERMINANT = 5
_COMPUTED_AS = {
    "bool": (np.int32, ("Pad", "ReduceMax", "ReduceMin", "ScatterElements", "ScatterND")),
    "int8": (np.float32, ("MaxPool",)),
    "uint8": (np.float32, ("MaxPool",)),
}


@rule("Expm1", "Log1p")
def function_that_is_exact_near_zero(node: gs.Node, op: Formula, context: Context) -> Replacement:
    x, orders = op.cast(node.inputs[0], np.float32), range(8, 0, -1)
    if node.op == "Expm1":
        far, series = op.Sub(op.Exp(x), 1.0), [1 / math.factorial(n) for n in orders]
    else:
        far, series = op.Log(op.Add(x, 1.0)), [-((-1) ** n) / n for n in orders]
    result = op.Where(op.Less(op.Abs(x), _SERIES_BELOW), op.Mul(x, op.polynomial(x, series)), far)
    return op.cast(result, walk.dtype_of(node.inputs[0]))


@rule("Mod")
def floored_remainder_of_floats(node: gs.Node, op: Formula, context: Context) -> Replacement:
    dividend, divisor = node.inputs
    if node.attrs.get("fmod") or not walk.is_float(dividend):
        return None
    rest = op.Mod(dividend, divisor, fmod=1)
    is_opposed = op.Less(op.Mul(op.Sign(rest), op.Sign(divisor)), 0)
    return op.Where(is_opposed, op.Add(rest, divisor), rest)


@rule("CumProd")
def cumulative_product_by_doubling(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor = node.inputs[0]
    axis = require_constant(node.inputs[1], "axis")[0] % context.rank(tensor)

    def shifted(tensor: gs.Tensor, by: int) -> gs.Tensor:
        if node.attrs.get("reverse"):
            return op.slice(op.pad(tensor, {axis: (0, by)}, 1), axis, by)
        return op.slice(op.pad(tensor, {axis: (by, 0)}, 1), axis, 0, -by)

    for step in range((context.largest(tensor)[axis] - 1).bit_length()):
        tensor = op.Mul(tensor, shifted(tensor, 1 << step))
    return shifted(tensor, 1) if node.attrs.get("exclusive") else tensor


@rule("Det")
def determinant_by_permutations(node: gs.Node, op: Formula, context: Context) -> Replacement:
    matrices = node.inputs[0]
    size = context.shape(matrices)[-1]
    if not isinstance(size, int):
        raise Decline("the Det's matrices have a dynamic size")
    if size > _LARGEST_DETERMINANT:
        raise Decline(
            f"the Det's matrices have more than {_LARGEST_DETERMINANT} rows: they have {size}"
        )
    orders = np.array(list(itertools.permutations(range(size))))
    signs = op.like(matrices, np.linalg.det(np.eye(size)[orders]))
    flat = op.reshape(matrices, *op.sizes(matrices)[:-2], size * size)
    factors = op.Gather(flat, orders + size * np.arange(size), axis=-1)
    terms = op.Mul(op.ReduceProd(factors, axes=[-1], keepdims=0), signs)
    return op.ReduceSum(terms, [-1], keepdims=0)


@rule("MatMul")
def vector_times_a_stack(node: gs.Node, op: Formula, context: Context) -> Replacement:
    left, right = node.inputs
    if len(left.shape or ()) != 1 or len(right.shape or ()) < 3:
        return None
    return op.Squeeze(op.MatMul(op.Unsqueeze(left, [0]), right), [-2])


@rule("MatMul")
def integer_matmul_as_a_sum(node: gs.Node, op: Formula, context: Context) -> Replacement:
    left, right = node.inputs
    if "int" not in str(walk.dtype_of(left)):
        return None
    require_affordable(math.prod(context.largest(node.outputs[0])) * context.largest(left)[-1])
    if context.rank(right) == 1:
        return op.ReduceSum(op.Mul(left, right), [-1], keepdims=0)
    rows = right if context.rank(left) == 1 else op.Unsqueeze(right, [-3])
    return op.ReduceSum(op.Mul(op.Unsqueeze(left, [-1]), rows), [-2], keepdims=0)


@rule("LogSoftmax", "Softmax")
def softmax_of_a_vector_as_a_row(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if len(node.inputs[0].shape or ()) != 1:
        return None
    return op.Squeeze(*op.clone(node, op.Unsqueeze(node.inputs[0], [0]), axis=1), [0])


@rule("Relu")
def integer_relu_as_a_maximum(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return op.Max(node.inputs[0], 0) if "int" in str(walk.dtype_of(node.inputs[0])) else None


@rule("BatchNormalization")
def normalization_by_the_batch(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if not node.attrs.get("training_mode"):
        return None
    tensor, rank = node.inputs[0], context.rank(node.inputs[0])
    gain, shift = (op.along(op.cast(t, walk.dtype_of(tensor)), 1, rank) for t in node.inputs[1:3])
    axes, momentum = [0, *range(2, rank)], node.attrs.get("momentum", 0.9)
    mean = op.ReduceMean(tensor, axes=axes)
    centred = op.Sub(tensor, mean)
    variance = op.ReduceMean(op.Mul(centred, centred), axes=axes)
    spread = op.Sqrt(op.Add(variance, node.attrs.get("epsilon", 1e-5)))
    running = []
    for old, new in zip(node.inputs[3:], (mean, variance), strict=True):
        kept, current = op.Mul(old, momentum), op.cast(op.reshape(new, -1), walk.dtype_of(old))
        running.append(op.Add(kept, op.Mul(current, 1 - momentum)))
    return op.Add(op.Mul(op.Div(centred, spread), gain), shift), *running


@rule(*{op for _, ops in _COMPUTED_AS.values() for op in ops})
def op_in_a_wider_dtype(node: gs.Node, op: Formula, context: Context) -> Replacement:
    dtype = walk.dtype_of(node.inputs[0])
    wide, ops = _COMPUTED_AS.get(str(dtype), (None, ()))
    if node.op not in ops:
        return None
    first, *others = op.clone(
        node, *(op.cast(t, wide) if walk.is_dtype(t, dtype) else t for t in node.inputs)
    )
    # Reducing an empty tensor gives the int32 minimum or maximum, so compare rather than cast.
    return op.Greater(first, 0) if dtype == np.bool_ else op.cast(first, dtype), *others


patch = rewriting(
    function_that_is_exact_near_zero,
    floored_remainder_of_floats,
    cumulative_product_by_doubling,
    determinant_by_permutations,
    integer_matmul_as_a_sum,
    integer_relu_as_a_maximum,
    vector_times_a_stack,
    softmax_of_a_vector_as_a_row,
    normalization_by_the_batch,
    op_in_a_wider_dtype,
)
