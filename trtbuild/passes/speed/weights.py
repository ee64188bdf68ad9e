"""Stores a decoder's weights as its single step reads them, so that all profiles share one copy.

For one row, TensorRT-RTX joins the products that read one tensor and transposes their weights. It
keeps that copy beside the one that prompts use, unless the graph has this form already. It folds a
Transpose of a constant, so the product is an Einsum.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.passes import cleanup
from trtbuild.passes.framework import Context
from trtbuild.records.generation import CACHE

_AXES = "abcdefg"


def share(graph: gs.Graph, context: Context) -> None:
    if not any(spec.kind == CACHE for spec in context.inputs):
        return
    cleanup.clean(graph, context)  # siblings may each have their own Cast
    shapes.infer(graph)
    siblings: dict[tuple[str, int], list[gs.Node]] = {}
    for node in graph.nodes:
        if (block := _block_of(node)) is not None:
            siblings.setdefault((node.inputs[0].name, block), []).append(node)
    for (_, block), nodes in siblings.items():
        if not block or len(nodes) > 1:
            _join(Ops(graph, f"{nodes[0].name}/joined"), nodes, block)
            context.changes["weights stored once for all profiles"] += len(nodes)
    walk.tidy(graph)
    shapes.infer(graph)


def _block_of(node: gs.Node) -> int | None:
    """That of an int4 weight, 0 for a float one, and None for a node that is no plain product."""
    if node.op not in ("MatMul", "Gemm") or node.inputs[0].shape is None:
        return None
    if (node.attrs.get("alpha", 1), node.attrs.get("beta", 1), node.attrs.get("transA", 0)) != (
        1,
        1,
        0,
    ):
        return None
    weight = node.inputs[1]
    if rounded := walk.producer(weight, "DequantizeLinear"):
        is_plain = node.op == "MatMul" and walk.is_dtype(rounded.inputs[0], "int4")
        return rounded.attrs.get("block_size") if is_plain else None
    return 0 if isinstance(weight, gs.Constant) and len(weight.shape) == 2 else None


def _join(op: Ops, nodes: list[gs.Node], block: int) -> None:
    data = nodes[0].inputs[0]
    if block:
        sources = [node.inputs[1].inputs[0].inputs for node in nodes]
        codes, scales = (np.concatenate([each[i].values for each in sources], 1) for i in (0, 1))
        widths = [each[0].shape[1] for each in sources]
        joined = op.MatMul(data, op.DequantizeLinear(codes, scales, axis=0, block_size=block))
    else:
        rows = [
            n.inputs[1].values if n.attrs.get("transB") else n.inputs[1].values.T for n in nodes
        ]
        widths, leading = list(map(len, rows)), _AXES[: len(data.shape) - 1]
        weight = np.ascontiguousarray(np.concatenate(rows))
        joined = op.Einsum(data, weight, equation=f"{leading}k,nk->{leading}n")
    count = len(nodes)
    results = op.Split(joined, np.array(widths), outputs=count, axis=-1) if count > 1 else [joined]
    for node, result in zip(nodes, results, strict=True):
        bias = walk.optional(node, 2)
        op.replace(node.outputs[0], result if bias is None else op.Add(result, bias))
        node.inputs.clear()  # this frees its weight before the next one is copied
