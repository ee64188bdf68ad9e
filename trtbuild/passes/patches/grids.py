"""Rewrites AffineGrid, and the variants of GridSample that a target lacks."""

from __future__ import annotations

import itertools
from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.passes.patches.resize import cubic_weight

# An interpolation tap: a pixel index on one axis, and its weight.
_Tap = tuple[gs.Tensor, gs.Tensor]


@rule("AffineGrid")
def affine_grid_from_ranges(node: gs.Node, op: Formula, context: Context) -> Replacement:
    theta, size = node.inputs
    (count,) = context.shape(size)
    if not isinstance(count, int):
        raise Decline("the AffineGrid's `size` input has a dynamic length")
    rank = count - 2
    columns = op.reshape(theta, -1, *[1] * rank, rank, rank + 1)
    grid = op.Gather(columns, rank, axis=-1)
    for axis in range(rank):
        steps = op.slice(size, 0, 2 + axis, 3 + axis)
        centred = op.Sub(op.Mul(op.arange(steps), 2), op.Sub(steps, 1))
        extent = op.Max(op.Sub(steps, 1), 1) if node.attrs.get("align_corners") else steps
        places = op.Div(op.cast(centred, np.float32), op.cast(extent, np.float32))
        if node.attrs.get("align_corners"):
            places = op.Where(op.Equal(steps, 1), -1.0, places)
        places = op.along(op.cast(places, walk.dtype_of(theta)), 1 + axis, rank + 2)
        grid = op.Add(grid, op.Mul(places, op.Gather(columns, rank - 1 - axis, axis=-1)))
    return grid


@rule("GridSample")
def grid_sample_from_gathers(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, grid = node.inputs
    rank, is_cubic = context.rank(tensor) - 2, "cubic" in node.attrs.get("mode", "")
    if rank == 2 and not (is_cubic and context.target.has_fault("cubic_sampling")):
        return None
    if rank == 3 and not is_cubic and context.target.has("volume_sampling"):
        return None
    context.rank(grid)
    batch, channels, *sizes = op.sizes(tensor)
    points = op.reshape(op.cast(grid, np.float32), batch, 1, -1, rank)
    per_axis = [
        _taps(node, op, op.Gather(points, rank - 1 - axis, axis=3), size)
        for axis, size in enumerate(sizes)
    ]
    flat, terms = op.reshape(op.cast(tensor, np.float32), batch, channels, -1), []
    for corner in itertools.product(*per_axis):
        index, weight = corner[0]
        for size, (place, share) in zip(sizes[1:], corner[1:], strict=True):
            index, weight = op.Add(op.Mul(index, size), place), op.Mul(weight, share)
        values = op.GatherElements(flat, op.Expand(index, op.shape(1, channels, 1)), axis=2)
        terms.append(op.Mul(values, weight))
    sampled = op.reshape(reduce(op.Add, terms), batch, channels, *op.sizes(grid)[1:-1])
    return op.cast(sampled, walk.dtype_of(tensor))


def _taps(node: gs.Node, op: Formula, coordinate: gs.Tensor, size: gs.Tensor) -> list[_Tap]:
    mode, padding = node.attrs.get("mode", "linear"), node.attrs.get("padding_mode", "zeros")
    last = op.cast(op.Sub(size, 1), np.float32)
    margin = 0.0 if node.attrs.get("align_corners") else 0.5
    extent = op.Add(last, 2 * margin)

    def clamped(place: gs.Tensor) -> gs.Tensor:
        if padding == "reflection":
            period = op.Max(op.Mul(extent, 2.0), 1.0)
            phase = op.Add(place, margin)
            phase = op.Sub(phase, op.Mul(op.Round(op.Div(phase, period)), period))
            place = op.Sub(op.Abs(phase), margin)
        return op.clamp(place, 0.0, last)

    place = op.Sub(op.Mul(op.Add(coordinate, 1.0), op.Mul(extent, 0.5)), margin)
    if padding != "zeros" and "cubic" not in mode:
        place = clamped(place)
    if mode == "nearest":
        rows, weights = [op.Round(place)], [op.constant(1, np.float32)]
    else:
        offsets = (-1.0, 0.0, 1.0, 2.0) if "cubic" in mode else (0.0, 1.0)
        rows = [op.Add(op.Floor(place), offset) for offset in offsets]
        gaps = [op.Abs(op.Sub(place, row)) for row in rows]
        weights = [cubic_weight(op, d, -0.75) if "cubic" in mode else op.Sub(1.0, d) for d in gaps]
    taps = []
    for row, weight in zip(rows, weights, strict=True):
        valid = clamped(row)
        share = op.Where(op.Equal(valid, row), weight, 0.0) if padding == "zeros" else weight
        taps.append((op.cast(op.Round(valid), np.int64), share))
    return taps


patch = rewriting(affine_grid_from_ranges, grid_sample_from_gathers)
