"""Models the error of the sums that TensorRT keeps in fp16.

A tensor core adds 16 products at a time, and rounds the running sum after each step. The errors of
the n steps add up to about sqrt(n / 2) times the error of rounding the result once. Emulating each
step would be slow, so the emulation multiplies that last rounding error by this factor.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes

_TERMS_PER_STEP = 16
_TERMS_OF_ONE_ROUNDING = 2 * _TERMS_PER_STEP
"""A sum of this many terms has the error of a single rounding."""


def with_fp16_sums(graph: gs.Graph) -> gs.Graph:
    """Return the graph with the error of fp16 sums added to its matmuls, convs and attentions."""
    if not any(map(sums_in_fp16, graph.nodes)):
        return graph
    graph = skeleton.copy(graph)
    for node in list(filter(sums_in_fp16, graph.nodes)):
        op = Ops(graph, f"{node.name}/sums")
        result = _attention(node, op) if node.op == "Attention" else _layer(node, op)
        op.replace(node.outputs[0], op.cast(result, np.float16))
    walk.tidy(graph)
    shapes.infer(graph)
    return graph


def sums_in_fp16(node: gs.Node) -> bool:
    """Return whether TensorRT may accumulate a node's sums in fp16, over many terms."""
    if node.op not in ("MatMul", "Gemm", "Conv", "Attention"):
        return False
    is_quantized = all(walk.producer(each, "DequantizeLinear") for each in node.inputs[:2])
    if is_quantized or not walk.is_dtype(node.inputs[0], np.float16):
        return False
    is_depthwise = node.op == "Conv" and list(node.inputs[1].shape or [1, 1])[1] == 1
    terms = None if node.op == "Attention" else count_terms(node)
    return not is_depthwise and (terms is None or terms > _TERMS_OF_ONE_ROUNDING)


def count_terms(node: gs.Node) -> int | None:
    """Return how many products a matmul or a conv adds for each result, or None if that varies."""
    weight = list(node.inputs[1].shape or [None])
    if node.op == "Conv":
        sizes = weight[1:]
    else:
        sizes = [weight[-1 if node.attrs.get("transB") or len(weight) == 1 else -2]]
    return math.prod(sizes) if walk.is_static(sizes) else None


def _layer(node: gs.Node, op: Ops) -> gs.Tensor:
    """Add nodes that compute a matmul or a conv in fp32, plus the error of fp16 accumulation.

    A conv's bias is added after its sum, as on a GPU.
    """
    data, weight, *bias = (op.cast(each, np.float32) for each in node.inputs if each.name)
    terms = count_terms(node) or op.Gather(op.Shape(data), -1)
    if node.op != "Conv" or not bias:
        return _with_sum_error(op, op.node(node.op, data, weight, *bias, **node.attrs), terms)
    sums = _with_sum_error(op, op.Conv(data, weight, **node.attrs), terms)
    return op.Add(sums, op.Reshape(bias[0], [-1] + [1] * (len(weight.shape) - 2)))


def _attention(node: gs.Node, op: Ops) -> gs.Tensor:
    """Add nodes that compute an `Attention` in fp32, plus the fp16 error of its two matmuls."""
    query, key, value, *mask = (op.cast(each, np.float32) for each in node.inputs)
    scaled = op.cast(op.cast(op.Mul(query, node.attrs["scale"]), np.float16), np.float32)
    scores = op.MatMul(scaled, op.Transpose(key, perm=[0, 1, 3, 2]))
    scores = op.cast(_with_sum_error(op, scores, query.shape[-1]), np.float16)
    scores = op.cast(scores, np.float32)
    weights = op.Softmax(op.Add(scores, *mask) if mask else scores, axis=-1)
    return _with_sum_error(op, op.MatMul(weights, value), op.Gather(op.Shape(key), 2))


def _with_sum_error(op: Ops, exact: gs.Tensor, terms: int | gs.Tensor) -> gs.Tensor:
    """Add nodes that perturb `exact` by the error of accumulating `terms` products in fp16.

    The final rounding is left out, since the caller casts the result to fp16.
    """
    count = op.cast(terms, np.float32) if isinstance(terms, gs.Tensor) else np.float32(terms)
    factor = op.Sqrt(op.Relu(op.Sub(op.Div(count, float(_TERMS_OF_ONE_ROUNDING)), 1.0)))
    # The error points away from the nearest fp16 value, so that the final cast cannot undo it.
    error = op.Sub(exact, op.cast(op.cast(exact, np.float16), np.float32))
    return op.Add(exact, op.Mul(error, factor))
