"""Replaces the experimental ops of early ONNX opsets, which ONNX's version converter skips."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph.formula import END, Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule


@rule("Affine", "ImageScaler", "ParametricSoftplus", "ScaledTanh")
def experimental_activation(node: gs.Node, op: Formula, context: Context) -> Replacement:
    x, alpha, beta = node.inputs[0], node.attrs.get("alpha", 1.0), node.attrs.get("beta", 0.0)
    if node.op == "ImageScaler":
        bias = op.like(x, np.reshape(node.attrs.get("bias", 0), (-1, 1, 1)))
        return op.Add(op.Mul(x, node.attrs.get("scale", 1.0)), bias)
    if node.op == "Affine":
        return op.Add(op.Mul(x, alpha), beta)
    activation = "Tanh" if node.op == "ScaledTanh" else "Softplus"
    return op.Mul(op.node(activation, op.Mul(x, beta)), alpha)


@rule("Crop", "DynamicSlice")
def experimental_slice(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if node.op == "DynamicSlice":
        return op.Slice(*node.inputs)
    left, top, right, bottom = node.attrs["border"]
    sides = node.attrs.get("scale")
    ends = [top + sides[0], left + sides[1]] if sides else [-bottom or END, -right or END]
    return op.Slice(node.inputs[0], [top, left], ends, [2, 3])


@rule("MeanVarianceNormalization")
def experimental_normalization(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if not node.attrs.keys() & {"across_channels", "normalize_variance"}:
        return None
    x = node.inputs[0]
    axes = [0, 1, 2, 3] if node.attrs.get("across_channels") else [0, 2, 3]
    if node.attrs.get("normalize_variance", 1):
        return op.MeanVarianceNormalization(x, axes=axes)
    return op.Sub(x, op.ReduceMean(x, axes=axes))


replace = rewriting(experimental_activation, experimental_slice, experimental_normalization)
