"""Speeds up a decoder by updating its KV cache in place."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from trtbuild.graph.ops import Ops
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
