"""The padding stage: finds where `Engine` may pad a call, and chooses the size grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import stopwatch
from trtbuild.cache.store import Cache, Entry
from trtbuild.profiles import size_grid
from trtbuild.profiles.buckets import dimensions_of
from trtbuild.profiles.optimization import corner
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.buckets import Padding, SizeGrid
from trtbuild.records.graph import TensorSpec
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Exported
from trtbuild.targets.target import Target

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

_MOST_WASTED_FLOPS = 3e11  # A GPU does this in about the time that a new shape costs the host.


@dataclass(frozen=True)
class PaddingSettings:
    profiles: tuple[Profile, ...]
    for_buckets: tuple[str, ...]
    for_the_grid: tuple[str, ...]
    max_gflops: float

    @staticmethod
    def of(recipe: Recipe, profiles: tuple[Profile, ...], target: Target) -> PaddingSettings:
        builder = recipe.builder
        is_wanted = target.flavor == "rtx" if builder.size_grid is None else builder.size_grid
        has_grid = is_wanted and not recipe.has_parts
        return PaddingSettings(
            profiles,
            tuple(dimensions_of(builder.buckets, profiles)),
            tuple(size_grid.grid_dimensions(profiles) if has_grid else ()),
            recipe.verify.max_gflops,
        )


def find_padding(
    cache: Cache, exported: Entry[Exported], settings: PaddingSettings
) -> Padding | None:
    """Return how calls can be padded without changing their results, or None if nothing pads."""
    if not settings.for_buckets and not settings.for_the_grid:
        return None

    @stopwatch.stage("padding")
    def make(_: Path) -> Padding:
        from trtbuild.accuracy.cases import load_cases
        from trtbuild.accuracy.invariance.padding_check import check_padding
        from trtbuild.graph import walk
        from trtbuild.graph.io import files

        graph, inputs = files.load(exported.folder / SOURCE_GRAPH), exported.record.inputs
        # Padding could take a branch, or prolong a loop, that the check's inputs do not.
        for_the_grid = () if any(map(walk.bodies, graph.nodes)) else settings.for_the_grid
        dimensions = list(dict.fromkeys([*settings.for_buckets, *for_the_grid]))
        if not dimensions:
            return Padding()
        cases, profiles = load_cases(exported.folder / CASES), settings.profiles
        padding = check_padding(graph, inputs, cases, profiles, dimensions, settings.max_gflops)
        grids = _grids(graph, inputs, profiles, padding) if for_the_grid else ()
        return padding.model_copy(update={"grids": tuple(grids)})

    return cache.stage("padding", (exported.digest, settings), Padding, make).record


def _grids(
    graph: gs.Graph, inputs: Sequence[TensorSpec], profiles: Sequence[Profile], padding: Padding
) -> list[SizeGrid]:
    from trtbuild.graph import cost
    from trtbuild.graph.sizes.shapes import Trace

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
