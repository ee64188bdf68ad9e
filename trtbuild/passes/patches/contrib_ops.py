"""Replaces onnxruntime's fused `com.microsoft` contrib ops with standard ONNX ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.operand_shapes import infer_operands
from trtbuild.passes.framework import Context, Decline, Replacement, Rewrite, Rule, rule

_ACTIVATIONS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"]}


def contributed(*ops: str) -> Callable[[Rewrite], Rule]:
    """Turn a function into a rewrite rule for these `com.microsoft` ops, as `@rule` does.

    The shapes of the node's inputs are inferred before the function runs. They may be unknown until
    then, because ONNX's shape inference stops at the first contrib op.
    """

    def decorate(rewrite: Rewrite) -> Rule:
        @wraps(rewrite)
        def inferring(node: gs.Node, op: Formula, context: Context) -> Replacement:
            infer_operands(node, op.graph.opset)
            return rewrite(node, op, context)

        return rule(*(f"com.microsoft.{name}" for name in ops))(inferring)

    return decorate


def summed(op: Formula, *terms: gs.Tensor | None) -> gs.Tensor:
    return reduce(op.Add, [each for each in terms if each is not None])


@contributed("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSplitGelu")
def fused_gelu(node: gs.Node, op: Formula, context: Context) -> Replacement:
    x = summed(op, node.inputs[0], walk.optional(node, 1))
    if node.op == "QuickGelu":
        return op.Mul(x, op.Sigmoid(op.Mul(x, node.attrs.get("alpha", 1.702))))
    if node.op == "FastGelu":
        inner = op.Mul(x, op.polynomial(op.Mul(x, x), [0.044715, 1]))
        gate = op.Tanh(op.Mul(inner, math.sqrt(2 / math.pi)))
        return op.Mul(op.Mul(x, 0.5), op.Add(gate, 1.0))
    if node.op == "BiasSplitGelu":
        half = node.inputs[1].shape[0] // 2
        return op.Mul(op.slice(x, -1, 0, half), _gelu(op, op.slice(x, -1, half)))
    return _gelu(op, x)


def _gelu(op: Formula, x: gs.Tensor) -> gs.Tensor:
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0))


@contributed("BiasAdd")
def fused_sum(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return summed(op, *node.inputs)


@contributed("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def normalized_sum(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Expand SkipLayerNormalization, or its RMS variant, into an Add and a normalization.

    The op's optional fourth output is the sum before normalization.
    """
    x, skip, gain = node.inputs[:3]
    is_rms, epsilon = "Simplified" in node.op, node.attrs.get("epsilon", 1e-12)
    if any(each.outputs for each in node.outputs[1:3]):
        raise Decline("the graph uses the normalization's mean or variance output")
    total = summed(op, x, walk.optional(node, 3 if is_rms else 4), skip)
    if is_rms:
        result = _rms_norm(op, total, gain, [-1], epsilon)
    else:
        result = op.LayerNormalization(total, gain, *node.inputs[3:4], epsilon=epsilon)
    return [result, None, None, total][: len(node.outputs)]


@rule("SimplifiedLayerNormalization")
def simplified_layer_norm(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Unfuse onnxruntime's RMS normalization, which it puts into the standard ONNX domain."""
    infer_operands(node, op.graph.opset)
    (x, gain), axis = node.inputs, node.attrs.get("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else context.rank(x)))
    result = _rms_norm(op, x, gain, axes, node.attrs.get("epsilon", 1e-5))
    return [result, None][: len(node.outputs)]


def _rms_norm(op: Formula, x: gs.Tensor, gain: gs.Tensor, axes: list[int], epsilon: float) -> Any:
    wide = op.cast(x, np.float32)
    size = op.Sqrt(op.Add(op.ReduceMean(op.Mul(wide, wide), axes=axes), epsilon))
    return op.Mul(op.cast(op.Div(wide, size), walk.dtype_of(gain)), gain)


@contributed("EmbedLayerNormalization")
def fused_embeddings(node: gs.Node, op: Formula, context: Context) -> Replacement:
    ids, types, words, places, segments, gain, offset, mask, positions = (
        walk.optional(node, index) for index in range(9)
    )
    positions = op.arange(op.size(ids, 1)) if positions is None else positions
    segment = None if segments is None else op.Gather(segments, types)
    total = summed(op, op.Gather(words, ids), op.Gather(places, positions), segment)
    result = op.LayerNormalization(total, gain, offset, epsilon=node.attrs.get("epsilon", 1e-12))
    ones = op.Equal(op.Mul(ids, 0) if mask is None else mask, 1)
    lengths = op.ReduceSum(op.cast(ones, np.int32), axes=[1], keepdims=0)
    return [result, lengths, total][: len(node.outputs)]


@contributed("FusedMatMul")
def fused_matmul(node: gs.Node, op: Formula, context: Context) -> Replacement:
    operands = []
    for letter, operand in zip("AB", node.inputs, strict=True):
        if node.attrs.get(f"transBatch{letter}"):
            operand = op.moveaxis(operand, 0, context.rank(operand) - 2)
        if node.attrs.get(f"trans{letter}") and context.rank(operand) > 1:
            operand = op.moveaxis(operand, -1, -2)
        operands.append(operand)
    product, alpha = op.MatMul(*operands), node.attrs.get("alpha", 1)
    return product if alpha == 1 else op.Mul(product, alpha)


@contributed("FusedConv", "FusedGemm")
def fused_activation(node: gs.Node, op: Formula, context: Context) -> Replacement:
    attrs = {name: value for name, value in node.attrs.items() if "activation" not in name}
    layer = op.node(node.op.removeprefix("Fused"), *node.inputs[:3], **attrs)
    result, kind = summed(op, layer, walk.optional(node, 3)), node.attrs.get("activation")
    listed = node.attrs.get("activation_params", [])
    if kind == "Clip":
        return op.Clip(result, *listed)
    if listed:
        given = dict(zip(_ACTIVATIONS.get(kind, []), listed, strict=False))
    else:
        given = {name: node.attrs.get(f"activation_{name}") for name in ("alpha", "beta")}
    return op.node(kind, result, **given) if kind else result


RULES = (
    fused_gelu,
    fused_sum,
    normalized_sum,
    simplified_layer_norm,
    fused_embeddings,
    fused_matmul,
    fused_activation,
)
