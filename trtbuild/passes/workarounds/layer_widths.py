"""Stops TensorRT-RTX from confusing linear layers that have one input size and different widths.

If two such matmuls have weights of [in, out], one of them may give garbage for up to 1.5% of all
row counts. Those are scattered, so checks at a few shapes rarely meet one. It is most likely if the
widths differ by a power of two, and has been seen if they differ by two such powers, as in 64 + 32.
With weights of [out, in] it does not happen, and the layers are as fast.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.ops import Ops
from trtbuild.graph.projections import (
    MATMULS,
    Projection,
    WeightTransposer,
    projections,
    write_transposed,
)
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_SPARE_COLUMNS = 32  # A multiple of this keeps the rows of an int4 weight aligned to 16 bytes.


def avoid(graph: gs.Graph, context: Context) -> None:
    _transpose_weights(graph, context)
    spare = _spare_columns(each for _, each in projections(graph) if each.is_quantized_in_blocks)

    @rule(*MATMULS)
    def spare_columns_added(node: gs.Node, op: Formula, context: Context) -> Replacement:
        projection, count = Projection.of(node), spare.get(node.name)
        return projection.with_spare_columns(op, count) if projection and count else None

    if any(spare.values()):
        rewriting(spare_columns_added)(graph, context)


def _transpose_weights(graph: gs.Graph, context: Context) -> None:
    """Store the weights as [out, in], apart from int4 ones, which RTX would transpose back."""
    found, transposed = list(projections(graph)), WeightTransposer()
    widths: dict[int, set[int]] = defaultdict(set)
    for group in _merged(each for _, each in found):
        own = [each.out_features for each in group]
        widths[group[0].in_features] |= {*own, sum(own)}
    for scope, layer in found:
        is_safe = layer.output_axis == 0 or len(widths[layer.in_features]) == 1
        if is_safe or layer.is_quantized_in_blocks:
            continue
        node, op = layer.node, Ops(scope, f"{layer.node.name}/transposed")
        weight = transposed(node.inputs[1], op)
        if node.op == "Gemm":
            node.inputs[1], node.attrs["transB"] = weight, 1
        else:
            write_transposed(node, weight, op)
        context.changes["weights transposed"] += 1
    if context.changes:
        walk.tidy(graph)
        shapes.infer(graph)


def _spare_columns(layers: Iterable[Projection]) -> dict[str, int]:
    """Return, by node name, the fewest columns to add so that no two widths may be confused."""
    taken: dict[int, set[int]] = defaultdict(set)
    spare: dict[str, int] = {}
    paddable = (each for each in layers if each.can_have_spare_columns)
    # The largest groups come first, and so keep their width.
    for group in sorted(_merged(paddable), key=len, reverse=True):
        others = taken[group[0].in_features]
        for count in itertools.count(0, _SPARE_COLUMNS):
            width = sum(each.out_features + count for each in group)
            if not any(_may_be_confused(width, other) for other in others):
                break
        others.add(width)
        spare |= {each.node.name: count for each in group}
    return spare


def _merged(layers: Iterable[Projection]) -> list[list[Projection]]:
    """Group the linear layers by their input, since TensorRT may run each group as one matmul."""
    groups = defaultdict(list)
    for each in layers:
        groups[each.data.name].append(each)
    return list(groups.values())


def _may_be_confused(one: int, other: int) -> bool:
    """Return whether two widths differ by a power of two, or by the sum or difference of two."""
    gap = abs(one - other)
    lowest_bit = gap & -gap
    return gap.bit_count() in (1, 2) or (gap + lowest_bit).bit_count() == 1
