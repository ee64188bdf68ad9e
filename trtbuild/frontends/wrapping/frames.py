"""Where a frame of any size lands in a model's input.

It is all in integers, so that a GPU's rounding cannot move a frame by a pixel.
"""

from __future__ import annotations

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph.formula import Formula
from trtbuild.recipe.processing import Preprocess


class Placement(NamedTuple):
    """Along one axis. Each is a number or, in a graph, a tensor."""

    frame: Any
    resized: Any
    offset: Any
    """Where the resized frame starts in the model's input. Negative for a crop."""


def placements(given: Preprocess, frame: tuple[int, int]) -> list[Placement]:
    assert given.size
    found = []
    for axis, (own, other) in enumerate((frame, frame[::-1])):
        wanted, across = given.size[axis], given.size[1 - axis]
        if given.letterbox:
            resized = max(1, min(wanted, round(Fraction(own * across, other))))
        elif given.resize and len(given.resize) == 1:
            resized = own * given.resize[0] // min(frame)
        else:
            resized = given.resize[axis] if given.resize else own
        found.append(Placement(own, resized, int((wanted - resized) / 2)))
    return found


def placements_in(op: Formula, given: Preprocess, frame: list[gs.Tensor]) -> list[Placement]:
    assert given.size
    found = []
    for axis, (own, other) in enumerate((frame, frame[::-1])):
        wanted, across = given.size[axis], given.size[1 - axis]
        if given.letterbox:
            resized = op.clamp(_rounded(op, op.Mul(own, across), other), 1, wanted)
        elif given.resize and len(given.resize) == 1:
            resized = op.Div(op.Mul(own, given.resize[0]), op.Min(*frame))
        else:
            resized = op.shape(given.resize[axis]) if given.resize else own
        border, cut = (op.Div(op.Max(op.Sub(*ends), 0), 2) for ends in _both_ways(wanted, resized))
        found.append(Placement(own, resized, op.Sub(border, cut)))
    return found


def resampled(pixels: Array, axis: int, place: Placement, size: int, fill: float) -> Array:
    """Bilinear, between pixel centres and with no antialiasing, as OpenCV resizes."""
    inside = np.arange(size) - place.offset
    source = ((inside + 0.5) * place.frame / place.resized - 0.5).clip(0, place.frame - 1)
    below, shape = source.astype(int), [-1] + [1] * (pixels.ndim - 1 - axis)
    low, high = (pixels.take(np.minimum(below + step, place.frame - 1), axis) for step in (0, 1))
    blended = low + (high - low) * (source - below).astype(np.float32).reshape(shape)
    return np.where(((inside >= 0) & (inside < place.resized)).reshape(shape), blended, fill)


def resampled_in(
    op: Formula, pixels: gs.Tensor, axis: int, place: Placement, size: int, fill: float | None
) -> gs.Tensor:
    """By gathers and not by Resize, so that every shape from here on is fixed."""
    inside, last = op.Sub(np.arange(size), place.offset), op.Sub(place.frame, 1)
    unit = op.Mul(place.resized, 2)
    source = op.Sub(op.Mul(op.Add(op.Mul(inside, 2), 1), place.frame), place.resized)
    source = op.clamp(source, 0, op.Mul(last, unit))
    below = op.Div(source, unit)
    remainder = op.Sub(source, op.Mul(below, unit))
    share = op.Div(op.cast(remainder, np.float32), op.cast(unit, np.float32))
    low, high = (op.Gather(pixels, at, axis=axis) for at in (below, op.Min(op.Add(below, 1), last)))
    blended = op.Add(low, op.Mul(op.Sub(high, low), op.along(share, axis, 4)))
    if fill is None:
        return blended
    is_covered = op.And(op.GreaterOrEqual(inside, 0), op.Less(inside, place.resized))
    return op.Where(op.along(is_covered, axis, 4), blended, fill)


def _both_ways(one: Any, other: Any) -> list[tuple[Any, Any]]:
    return [(one, other), (other, one)]


def _rounded(op: Formula, dividend: gs.Tensor, divisor: gs.Tensor) -> gs.Tensor:
    """A half goes to the even side, as in Python."""
    floor = op.Div(dividend, divisor)
    is_odd = op.Sub(floor, op.Mul(op.Div(floor, 2), 2))
    doubled = op.Add(op.Add(op.Mul(dividend, 2), divisor), op.Sub(is_odd, 1))
    return op.Div(doubled, op.Mul(divisor, 2))
