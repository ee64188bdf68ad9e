"""Widens a linear layer that TensorRT-RTX could take for another one of a similar width.

If two matmuls have the same input size, and output sizes such as 128 and 192, one of them gives
garbage for about 1.5% of all row counts. Those are scattered, so checks at a few shapes rarely meet
one. It has been seen for output sizes that differ by 32, 64 or 128, and by at most a factor of 1.5.
Spare columns in one of the weights change that difference.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.workarounds.projections import MATMULS, SPARE_COLUMNS, Projection

_FAULTY_GAPS = (32, 64, 128)
_LARGEST_RATIO = 1.5


def avoid(graph: gs.Graph, context: Context) -> None:
    spare = _spare_columns(graph)

    @rule(*MATMULS)
    def spare_columns_added(node: gs.Node, op: Formula, context: Context) -> Replacement:
        projection, count = Projection.of(node), spare.get(node.name)
        return projection.with_spare_columns(op, count) if projection and count else None

    rewriting(spare_columns_added)(graph, context)


def _spare_columns(graph: gs.Graph) -> dict[str, int]:
    """Return, by node name, the fewest columns to add so that no two matmuls are similar."""
    taken: dict[int, set[int]] = defaultdict(set)
    spare: dict[str, int] = {}
    # The largest groups come first, and so keep their width.
    for group in sorted(_merged_projections(graph), key=len, reverse=True):
        others = taken[group[0].in_features]
        for count in itertools.count(0, SPARE_COLUMNS):
            width = sum(each.out_features + count for each in group)
            if not any(_are_similar(width, other) for other in others):
                break
        others.add(width)
        spare |= {each.node.name: count for each in group}
    return spare


def _merged_projections(graph: gs.Graph) -> list[list[Projection]]:
    """Group the linear layers by their input, since TensorRT runs each group as one matmul."""
    groups = defaultdict(list)
    for projection in filter(None, map(Projection.of, walk.nodes(graph))):
        if projection.has_a_constant_weight:
            data = projection.node.inputs[0]
            cast = walk.producer(data, "Cast")  # Equal Casts are not merged until the last pass.
            groups[(cast.inputs[0] if cast else data).name].append(projection)
    return list(groups.values())


def _are_similar(one: int, other: int) -> bool:
    return abs(one - other) in _FAULTY_GAPS and max(one, other) <= _LARGEST_RATIO * min(one, other)
