"""Builds ONNX nodes that resize images (frames) of any size to the model's input size.

Positions are computed in integers, so that a GPU's rounding cannot move a frame by a pixel. The
resize is made of gathers: TensorRT's Resize cannot antialias, and gathers give a fixed shape.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data.sizing import Placement, Sizing
from trtbuild.graph.formula import Formula
from trtbuild.passes.patches.resize import cubic_weight

RADIUS = {"bilinear": 1, "bicubic": 2}
"""The filters that a plan can apply, with the radius of each in pixels when upscaling."""
_PILLOWS_CUBIC = -0.5
_HALF = 0.5 + 2**-12
"""Added before Floor to round. Exact halves are common, and the small excess rounds them up on
every device, whatever its order of summation."""


def sized(
    op: Formula, sent: gs.Tensor, axes: Sequence[int], sizing: Sizing, *, rounds: bool
) -> tuple[gs.Tensor, list[Placement]]:
    """Add nodes that resize, crop or letterbox the frames to the model's size.

    Returns the float32 images, and the frame's placement along each of `axes`, the height and the
    width. With `rounds`, each pass rounds to integers from 0 to 255, as Pillow does for 8-bit
    images.
    """
    pixels = op.cast(sent, np.float32)
    # TensorRT cannot take the shape of a uint8 tensor, so measure it after the cast.
    frame = [op.size(pixels, axis) for axis in axes]
    placements = _placements(op, sizing, frame)
    if rounds and sent.dtype != np.uint8:
        pixels = _round_to_8_bits(op, pixels)
    # Pillow resizes the width first, which matters once a pass is rounded. Otherwise the height
    # goes first, since whole rows are cheaper to gather.
    for index in (1, 0) if rounds else (0, 1):
        place, axis = placements[index], axes[index]
        inside = op.Sub(np.arange(sizing.size[index]), place.offset)
        if sizing.antialias:
            reach = _reach(op, sizing, frame, place)
            pixels = _filtered(op, pixels, axis, place, inside, sizing.filter, reach)
        else:
            pixels = _bilinear(op, pixels, axis, place, inside)
        if rounds:
            pixels = _round_to_8_bits(op, pixels)
        if _may_leave_a_border(sizing, index):
            is_covered = op.And(op.GreaterOrEqual(inside, 0), op.Less(inside, place.resized))
            pixels = op.Where(op.along(is_covered, axis, 4), pixels, float(sizing.fill))
    return pixels, placements


def _placements(op: Formula, sizing: Sizing, frame: list[gs.Tensor]) -> list[Placement]:
    """Add nodes that compute the resized length and the crop or padding offset along each axis.

    This is the graph version of `Sizing.placements`.
    """
    found = []
    for index, (side, other) in enumerate((frame, frame[::-1])):
        wanted, across = sizing.size[index], sizing.size[1 - index]
        if sizing.letterbox:
            resized = op.clamp(_rounded(op, op.Mul(side, across), other), 1, wanted)
        elif len(sizing.resize) == 1:
            resized = op.Div(op.Mul(side, sizing.resize[0]), op.Min(*frame))
        else:
            resized = op.shape(sizing.resize[index]) if sizing.resize else side
        room, excess = op.Max(op.Sub(wanted, resized), 0), op.Max(op.Sub(resized, wanted), 0)
        cut = _rounded(op, excess, op.shape(2)) if sizing.crops_to_even else op.Div(excess, 2)
        found.append(Placement(side, resized, op.Sub(op.Div(room, 2), cut)))
    return found


def _may_leave_a_border(sizing: Sizing, index: int) -> bool:
    if not sizing.resize:
        return True
    return sizing.resize[index % len(sizing.resize)] < sizing.size[index]


def _reach(op: Formula, sizing: Sizing, frame: list[gs.Tensor], place: Placement) -> gs.Tensor:
    """Add nodes for an upper bound on the resize filter's radius, in pixels of the original image.

    TensorRT sizes its buffers at a profile's max shape, so the bound must never shrink as the image
    grows. The plain ratio `frame / resized` can shrink, since `resized` is rounded.
    """
    radius = RADIUS[sizing.filter]
    if len(sizing.resize) == 1:
        side = sizing.resize[0]
        covered, per = op.Mul(op.Min(*frame), radius * (side + 1)), op.shape(side * side)
    else:
        covered, per = op.Mul(place.frame, radius), place.resized
    return op.Max(op.Div(op.Add(covered, op.Sub(per, 1)), per), radius)


def _filtered(
    op: Formula,
    pixels: gs.Tensor,
    axis: int,
    place: Placement,
    inside: gs.Tensor,
    name: str,
    reach: gs.Tensor,
) -> gs.Tensor:
    """Resize one axis as Pillow does: the filter widens by the factor that the image shrinks."""
    unit, last = op.Mul(place.resized, 2), op.Sub(place.frame, 1)
    centres = _centres(op, place, op.clamp(inside, 0, op.Sub(place.resized, 1)))
    # Div rounds towards zero, so `unit` is added to keep the dividend positive.
    first = op.Sub(op.Div(op.Add(centres, unit), unit), reach)
    # The shape is [taps, size].
    taps = op.Add(op.Unsqueeze(op.arange(op.Mul(reach, 2)), [1]), first)
    width = op.cast(op.Mul(op.Max(place.frame, place.resized), 2), np.float32)
    distance = op.Abs(op.Div(op.cast(op.Sub(op.Mul(taps, unit), centres), np.float32), width))
    if name == "bicubic":
        weights = cubic_weight(op, distance, _PILLOWS_CUBIC)
    else:
        weights = op.Relu(op.Sub(1.0, distance))
    within = op.clamp(taps, 0, last)
    weights = op.Mul(weights, op.cast(op.Equal(within, taps), np.float32))
    weights = op.Div(weights, op.ReduceSum(weights, axes=[0]))
    weighted = op.Mul(op.Gather(pixels, within, axis=axis), op.along(weights, axis, 4))
    return op.ReduceSum(weighted, axes=[axis], keepdims=0)


def _bilinear(
    op: Formula, pixels: gs.Tensor, axis: int, place: Placement, inside: gs.Tensor
) -> gs.Tensor:
    """Resize one axis as OpenCV does, between the two nearest pixels."""
    unit, last = op.Mul(place.resized, 2), op.Sub(place.frame, 1)
    centres = op.clamp(_centres(op, place, inside), 0, op.Mul(last, unit))
    below = op.Div(centres, unit)
    remainder = op.Sub(centres, op.Mul(below, unit))
    fraction = op.Div(op.cast(remainder, np.float32), op.cast(unit, np.float32))
    low, high = (op.Gather(pixels, at, axis=axis) for at in (below, op.Min(op.Add(below, 1), last)))
    return op.Add(low, op.Mul(op.Sub(high, low), op.along(fraction, axis, 4)))


def _centres(op: Formula, place: Placement, inside: gs.Tensor) -> gs.Tensor:
    """Add nodes that compute where each resized pixel's centre lies in the original image.

    To stay in integers, the positions are multiplied by twice the resized length.
    """
    return op.Sub(op.Mul(op.Add(op.Mul(inside, 2), 1), place.frame), place.resized)


def _round_to_8_bits(op: Formula, pixels: gs.Tensor) -> gs.Tensor:
    return op.clamp(op.Floor(op.Add(pixels, _HALF)), 0.0, 255.0)


def _rounded(op: Formula, dividend: gs.Tensor, divisor: gs.Tensor) -> gs.Tensor:
    """Divide to the nearest integer. A half goes to the even side, as in Python."""
    floor = op.Div(dividend, divisor)
    is_odd = op.Sub(floor, op.Mul(op.Div(floor, 2), 2))
    doubled = op.Add(op.Add(op.Mul(dividend, 2), divisor), op.Sub(is_odd, 1))
    return op.Div(doubled, op.Mul(divisor, 2))
