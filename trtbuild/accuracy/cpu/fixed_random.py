"""Replaces a graph's random draws by fixed noise, so that two runs can be compared."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import random_ops, walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes


def with_fixed_noise(graph: gs.Graph) -> gs.Graph:
    """Return a copy whose random ops give fixed values, or `graph` itself if it has none."""
    if not random_ops.nodes(graph):
        return graph
    graph = skeleton.copy(graph)
    shapes.infer(graph)
    for scope in list(walk.graphs(graph)):
        for node in list(filter(random_ops.draws, scope.nodes)):
            op, results = Ops(scope, f"{node.name}/fixed"), list(node.outputs)
            for result, values in zip(results, _replacements(node, op), strict=False):
                if result.name:
                    op.replace(result, op.cast(values, walk.dtype_of(result) or np.float32))
    walk.tidy(graph)
    return graph


def _replacements(node: gs.Node, op: Ops) -> list[gs.Tensor]:
    attrs = node.attrs
    if node.op == "Multinomial":
        return [_multinomial(node.inputs[0], attrs.get("sample_size", 1), op)]
    shape = op.Shape(node.inputs[0]) if node.inputs else op.constant(attrs["shape"], np.int64)
    if node.op.startswith("RandomNormal"):
        scaled = op.Mul(_fixed_noise("normal", shape, op), attrs.get("scale", 1.0))
        return [op.Add(scaled, attrs.get("mean", 0.0))]
    uniform = _fixed_noise("uniform", shape, op)
    if node.op.startswith("RandomUniform"):
        low, high = attrs.get("low", 0.0), attrs.get("high", 1.0)
        return [op.Add(op.Mul(uniform, high - low), low)]
    values = op.cast(node.inputs[0], np.float32)
    if node.op == "Bernoulli":
        return [op.Less(uniform, values)]
    ratio = op.cast(walk.optional(node, 1) or op.constant(0.5), np.float32)
    keep = op.Sub(1.0, op.Mul(ratio, op.cast(node.inputs[2], np.float32)))
    kept = op.Less(uniform, keep)
    return [op.Div(op.Mul(values, op.cast(kept, np.float32)), keep), kept]


def _fixed_noise(distribution: str, shape: gs.Tensor, op: Ops) -> gs.Tensor:
    """Add nodes that fill `shape` by repeating a fixed table of random numbers."""
    table, count = random_ops.table(distribution), element_count(shape, op)
    repeated = op.Tile(table, op.Add(op.Div(count, [len(table)]), [1]))
    return op.Reshape(first_elements(repeated, count, op), shape)


def element_count(shape: gs.Tensor, op: Ops) -> gs.Tensor:
    """Add nodes that compute how many elements a shape has, as a vector of length 1."""
    return op.ReduceProd(op.Concat(shape, op.constant([1], np.int64), axis=0), keepdims=1)


def first_elements(vector: gs.Tensor, count: gs.Tensor, op: Ops) -> gs.Tensor:
    """Add nodes for `vector[:count]`. They use Compress, since old Slices take only constants."""
    return op.Compress(vector, op.ConstantOfShape(count, value=gs.Constant("", np.array([True]))))


def _multinomial(logits: gs.Tensor, count: int, op: Ops) -> gs.Tensor:
    """Add nodes that sample classes by comparing cumulative probabilities with fixed noise."""
    cumulative = op.CumSum(op.Softmax(op.cast(logits, np.float32), axis=1), np.int64(1))
    uniform = _fixed_noise("uniform", op.shape(op.size(logits, 0), count, 1), op)
    passed = op.Less(op.Unsqueeze(op.Slice(cumulative, [0], [-1], [1]), axes=[1]), uniform)
    return op.ReduceSum(op.cast(passed, np.int64), axes=[2], keepdims=0)
