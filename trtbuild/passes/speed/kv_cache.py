"""Writes new keys and values into a cache where it lies, and not into a copy of all of it."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from trtbuild.graph import opset
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.passes import cleanup
from trtbuild.passes.framework import WHOLE_GRAPH, Context, Replacement, rewriting, rule
from trtbuild.records.generation import CACHE, PAST
from trtbuild.records.graph import TensorSpec

_OPSET = 24


def write_in_place(graph: gs.Graph, context: Context) -> None:
    if not any(spec.kind == CACHE for spec in context.inputs):
        return
    cleanup.clean(graph, context)  # TensorRT takes no Cast between the bindings and the write
    try:
        opset.convert(graph, max(graph.opset, _OPSET))
    except opset.OpsetError as error:
        context.declined[WHOLE_GRAPH] = f"it cannot move to opset {_OPSET} ({error})"
        return
    shapes.infer(graph)
    rewriting(cache_written_in_place)(graph, context)


def with_aliases(graph: gs.Graph, inputs: Iterable[TensorSpec]) -> list[TensorSpec]:
    """Mark each input that TensorRT overwrites with the output that feeds it."""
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
