"""Stops TensorRT-RTX from mixing up the heads of a fused query, key and value projection.

RTX cuts such a weight, as in GPT-2, into three. It guesses from the sizes whether the columns are
ordered [3, heads] or [heads, 3], and guesses wrongly if the axis before them, usually the sequence,
is fixed at the number of heads. It only cuts a weight that is three times as wide as it is high.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.projections import MATMULS, Projection
from trtbuild.graph.sizes.shapes import Trace
from trtbuild.graph.traversal import reachable, users
from trtbuild.passes.barriers import copied
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_SPARE_COLUMNS = 8  # A multiple of this keeps the rows aligned for the tensor cores.
_VIEWS = ("Cast", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")


@rule(*MATMULS)
def projection_kept_whole(node: gs.Node, op: Formula, context: Context) -> Replacement:
    projection = Projection.of(node)
    if projection is None or projection.out_features != 3 * projection.in_features:
        return None
    if not _may_be_misread(projection, context):
        return None
    if isinstance(node.inputs[1], gs.Constant):
        return projection.with_spare_columns(op, _SPARE_COLUMNS)
    return copied(op, op.clone(node)[0])


def _may_be_misread(projection: Projection, context: Context) -> bool:
    """Return whether a profile of the plan may fix the number of tokens at the number of heads.

    A fixed size is always a profile's opt size, unless it is that of a bucket.
    """
    has_buckets = context.builder.buckets != "off"
    traces = context.sizes.at_min_and_max() if has_buckets else context.sizes.at_opt()
    return any(
        heads > 1 and (heads <= tokens if has_buckets else heads == tokens)
        for trace in traces
        for tokens, heads in _tokens_and_heads(projection, trace)
    )


def _tokens_and_heads(projection: Projection, trace: Trace) -> Iterator[tuple[int, int]]:
    """Yield both sizes wherever a third of the projection's result is divided into heads."""
    views = reachable([projection.node], lambda node: filter(_is_a_view, users(node.outputs)))
    for tensor in (each for node in views.values() for each in node.outputs):
        shape = trace.shape(tensor) or ()
        if len(shape) > 2 and shape[-2] * shape[-1] == projection.in_features:
            yield shape[-3], shape[-2]
        if len(shape) == 3:
            attentions = (each for each in tensor.outputs if "q_num_heads" in each.attrs)
            yield from ((shape[1], each.attrs["q_num_heads"]) for each in attentions)


def _is_a_view(node: gs.Node) -> bool:
    """Return whether a node only selects or reshapes values, or adds a bias to them."""
    adds_a_bias = node.op == "Add" and any(walk.constant(t) is not None for t in node.inputs)
    return adds_a_bias or node.op in _VIEWS


avoid = rewriting(projection_kept_whole)
