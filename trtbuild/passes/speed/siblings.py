"""Joins the matmuls that read one tensor, such as Q, K and V, before TensorRT does it worse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.passes import cleanup
from trtbuild.passes.framework import Context

_AXES = "abcdefg"


def join(graph: gs.Graph, context: Context) -> None:
    """Turn each set of fp16 layers with one input into one MatMul and a Split.

    If TensorRT-RTX joins them, it no longer recognizes the casts that `wide_sums` adds. It then
    multiplies in TF32, which takes three times as long.
    """
    layers = (node for node in graph.nodes if _block_of(node) == 0)
    if sum(walk.is_dtype(node.inputs[0], np.float16) for node in layers) < 2:
        return
    joined: dict[object, gs.Constant] = {}  # A model may use the same layers many times.
    for nodes, block in _siblings(graph, context):
        if block or len(nodes) == 1 or not walk.is_dtype(nodes[0].inputs[0], np.float16):
            continue
        op = Ops(graph, f"{nodes[0].name}/joined")
        key = tuple((node.inputs[1].name, node.attrs.get("transB")) for node in nodes)
        if key not in joined:
            weight = np.concatenate([_rows(node).T for node in nodes], 1)
            joined[key] = op.constant(np.ascontiguousarray(weight))
        _split_among(nodes, op, op.MatMul(nodes[0].inputs[0], joined[key]))
        context.changes["matmuls joined"] += len(nodes)
    walk.tidy(graph)
    shapes.infer(graph)


def share_weights(graph: gs.Graph, context: Context) -> None:
    """Make the prefill and decode profiles of a language model share one copy of the weights.

    For single-token decoding, TensorRT-RTX concatenates and transposes the weights of matmuls that
    have the same input, and stores that copy in addition to the one for prefill. This pass stores
    the weights in that layout from the start. The matmul is written as an Einsum, because TensorRT
    would constant-fold a Transpose of the weights.
    """
    if not context.has_kv_cache:
        return
    for nodes, block in _siblings(graph, context):
        if block and len(nodes) == 1:
            continue
        op, data = Ops(graph, f"{nodes[0].name}/joined"), nodes[0].inputs[0]
        if block:
            sources = [node.inputs[1].inputs[0].inputs for node in nodes]
            codes, scales = (np.concatenate([s[i].values for s in sources], 1) for i in (0, 1))
            product = op.MatMul(data, op.DequantizeLinear(codes, scales, axis=0, block_size=block))
        else:
            leading = _AXES[: len(data.shape) - 1]
            weight = np.ascontiguousarray(np.concatenate(list(map(_rows, nodes))))
            product = op.Einsum(data, weight, equation=f"{leading}k,nk->{leading}n")
        _split_among(nodes, op, product)
        context.changes["weights stored once for all profiles"] += len(nodes)
    walk.tidy(graph)
    shapes.infer(graph)


def _siblings(graph: gs.Graph, context: Context) -> Iterator[tuple[list[gs.Node], int]]:
    """Yield each set of matmuls with one input and one block size, and that block size."""
    cleanup.clean(graph, context)  # This merges duplicate Casts, so matmuls share their input.
    shapes.infer(graph)
    found: dict[tuple[str, int], list[gs.Node]] = {}
    for node in graph.nodes:
        if (block := _block_of(node)) is not None:
            found.setdefault((node.inputs[0].name, block), []).append(node)
    return ((nodes, block) for (_, block), nodes in found.items())


def _block_of(node: gs.Node) -> int | None:
    """Return the quantization block size of a matmul's int4 weight, or 0 for a float weight.

    Return None for any node whose weight cannot be rearranged.
    """
    if node.op not in ("MatMul", "Gemm") or node.inputs[0].shape is None:
        return None
    is_scaled = node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) != 1
    if is_scaled or node.attrs.get("transA"):
        return None
    weight = node.inputs[1]
    if rounded := walk.producer(weight, "DequantizeLinear"):
        is_plain = node.op == "MatMul" and walk.is_dtype(rounded.inputs[0], "int4")
        return rounded.attrs.get("block_size") if is_plain else None
    return 0 if isinstance(weight, gs.Constant) and len(weight.shape) == 2 else None


def _rows(node: gs.Node) -> Array:
    """Return a layer's float weight with one row for each output."""
    weight: Array = node.inputs[1].values
    return weight if node.attrs.get("transB") else weight.T


def _split_among(nodes: Sequence[gs.Node], op: Ops, product: gs.Tensor) -> None:
    """Replace each layer by its columns of `product`, plus its bias."""
    widths = np.array([n.inputs[1].shape[0 if n.attrs.get("transB") else 1] for n in nodes])
    parts = op.Split(product, widths, outputs=len(nodes), axis=-1) if len(nodes) > 1 else [product]
    for node, part in zip(nodes, parts, strict=True):
        bias = walk.optional(node, 2)
        op.replace(node.outputs[0], part if bias is None else op.Add(part, bias))
        node.inputs.clear()  # This frees the old weight before the next one is copied.
