"""Finds how an exported graph's calls can be padded, and which sizes are worth padding up to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.invariance.padding_check import check_padding
from trtbuild.cache.store import Entry
from trtbuild.graph import cost, walk
from trtbuild.graph.io import files
from trtbuild.graph.sizes.shapes import Trace
from trtbuild.profiles import size_grid
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.buckets import Padding, SizeGrid
from trtbuild.records.graph import TensorSpec
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Exported

_MOST_WASTED_FLOPS = 3e11  # A GPU does this in about the time that a new shape costs the host.


def find_safe_padding(
    exported: Entry[Exported],
    profiles: Sequence[Profile],
    for_buckets: Sequence[str],
    for_the_grid: Sequence[str],
    max_gflops: float,
) -> Padding:
    """Test the dimensions that have buckets or may get a size grid, and choose that grid."""
    graph, inputs = files.load(exported.folder / SOURCE_GRAPH), exported.record.inputs
    # Padding could take a branch, or prolong a loop, that the check's inputs do not.
    for_the_grid = () if any(map(walk.bodies, graph.nodes)) else for_the_grid
    dimensions = list(dict.fromkeys([*for_buckets, *for_the_grid]))
    if not dimensions:
        return Padding()
    cases = load_cases(exported.folder / CASES)
    padding = check_padding(graph, inputs, cases, profiles, dimensions, max_gflops)
    grids = _grids(graph, inputs, profiles, padding) if for_the_grid else ()
    return padding.model_copy(update={"grids": tuple(grids)})


def _grids(
    graph: gs.Graph, inputs: Sequence[TensorSpec], profiles: Sequence[Profile], padding: Padding
) -> list[SizeGrid]:
    grids = []
    for index, profile in enumerate(profiles):
        chosen = size_grid.grid_of(
            profile, padding.dimensions, size_grid.MOST_SHAPES // len(profiles)
        )
        # A model may compute differently at sizes above those that the padding check could run.
        sizes = {n: tuple(s for s in each if s <= padding.largest[n]) for n, each in chosen.items()}
        if sizes and all(sizes.values()):
            opt = corner(profile, "opt")
            flops = cost.total_flops(graph, Trace.of(graph, inputs, opt))
            most_added = _MOST_WASTED_FLOPS * math.prod(opt.values()) / max(flops, 1)
            grids.append(SizeGrid(profile=index, sizes=sizes, most_added=int(most_added)))
    return grids
