"""Speeds up a decoder with a KV cache: in-place cache updates and shared weights."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.projections import equation_for
from trtbuild.graph.sizes import shapes
from trtbuild.passes import cleanup
from trtbuild.passes.framework import Context, Replacement, rewriting, rule, upgrade_opset
from trtbuild.records.generation import CACHE, PAST
from trtbuild.records.graph import TensorSpec

_OPSET = 24


def write_in_place(graph: gs.Graph, context: Context) -> None:
    """Write new keys and values into the KV cache in place, instead of copying the whole cache."""
    if not context.has_kv_cache:
        return
    cleanup.clean(graph, context)  # TensorRT allows no Cast between a binding and the write.
    if upgrade_opset(graph, context, _OPSET):
        rewriting(cache_written_in_place)(graph, context)


def with_aliases(graph: gs.Graph, inputs: Iterable[TensorSpec]) -> list[TensorSpec]:
    """Set `is_aliased` on each input that shares its memory with an output, as a KV cache does."""
    written = {node.inputs[0].name for node in graph.nodes if node.op == "TensorScatter"}
    return [spec.model_copy(update={"is_aliased": spec.name in written}) for spec in inputs]


@rule("ScatterElements")
def cache_written_in_place(node: gs.Node, op: Ops, context: Context) -> Replacement:
    cache, _, new = node.inputs
    pairs = {(spec.name, spec.fed_by) for spec in context.inputs if spec.kind == CACHE}
    if (cache.name, node.outputs[0].name) not in pairs:
        return None
    starts = next(tensor for tensor in op.graph.inputs if tensor.name == PAST)
    return op.TensorScatter(cache, new, op.cast(starts, "int64"), axis=-2, mode="linear")


def share_weights(graph: gs.Graph, context: Context) -> None:
    """Make the prefill and decode profiles of a language model share one copy of the weights.

    For single-token decoding, TensorRT-RTX concatenates and transposes the weights of matmuls that
    have the same input, and stores that copy in addition to the one for prefill. This pass stores
    the weights in that layout from the start. The matmul is written as an Einsum, because TensorRT
    would constant-fold a Transpose of the weights.
    """
    if not context.has_kv_cache:
        return
    cleanup.clean(graph, context)  # This merges duplicate Casts, so matmuls share their input.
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
    """Return the quantization block size of a matmul's int4 weight, or 0 for a float weight.

    Return None for any node whose weight `share_weights` cannot rearrange.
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
    if walk.is_dtype(weight, "bfloat16"):  # ONNX's Einsum does not take it.
        return None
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
        widths = list(map(len, rows))
        weight = np.ascontiguousarray(np.concatenate(rows))
        joined = op.Einsum(data, weight, equation=equation_for(data))
    count = len(nodes)
    results = op.Split(joined, np.array(widths), outputs=count, axis=-1) if count > 1 else [joined]
    for node, result in zip(nodes, results, strict=True):
        bias = walk.optional(node, 2)
        op.replace(node.outputs[0], result if bias is None else op.Add(result, bias))
        node.inputs.clear()  # This frees the old weight before the next one is copied.
