"""Rewrites the Resize variants that TensorRT lacks as weighted gathers, one axis at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_NATIVE_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_INNERMOST_AXES = {"nearest": 3, "linear": 3, "cubic": 2}  # how many axes TensorRT can resize
_RADIUS = {"linear": 1, "cubic": 2}


@dataclass(frozen=True)
class ResizedAxis:
    index: int
    before: gs.Tensor
    after: gs.Tensor
    """The size of the axis after resizing. Like `before`, it is an int64 vector of length 1."""
    scale: gs.Tensor
    region: tuple[gs.Tensor, gs.Tensor] | None


@rule("Resize")
def resize_from_gathers(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if _is_native(node):
        return _without_axes(node, op, context)
    source = node.inputs[0]
    tensor, outside = op.cast(source, np.float32), []
    for axis in resized_axes(node, op, context):
        places, rank = source_coordinates(node, op, axis), len(source.shape)
        last = op.Sub(axis.before, 1)
        if node.attrs.get("mode", "nearest") == "nearest":
            nearest = op.cast(_rounded(node, op, places), np.int64)
            tensor = op.Gather(tensor, op.clamp(nearest, 0, last), axis=axis.index)
        else:
            taps, weights = _filter(node, op, axis, places)
            rows = op.Gather(tensor, op.clamp(taps, 0, last), axis=axis.index)
            weighted = op.Mul(rows, op.along(weights, axis.index, rank))
            tensor = op.ReduceSum(weighted, [axis.index + 1], keepdims=0)
        if axis.region:
            beyond = op.Or(op.Less(places, 0.0), op.Greater(places, op.cast(last, np.float32)))
            outside.append(op.along(beyond, axis.index, rank))
    if outside:
        fill = node.attrs.get("extrapolation_value", 0.0)
        tensor = op.Where(reduce(op.Or, outside), fill, tensor)
    return op.cast(tensor, walk.dtype_of(source))


def _is_native(node: gs.Node) -> bool:
    attrs, source, result = node.attrs, node.inputs[0], node.outputs[0]
    outer = slice(-_INNERMOST_AXES[attrs.get("mode", "nearest")])
    pairs = zip((source.shape or ())[outer], (result.shape or ())[outer], strict=False)
    return (
        not attrs.get("antialias")
        and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        and attrs.get("coordinate_transformation_mode", "half_pixel") in _NATIVE_COORDINATES
        and not any(walk.is_static(pair) and pair[0] != pair[1] for pair in pairs)
    )


def _without_axes(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Rewrite a Resize without its `axes` attribute, which opsets before 18 lack.

    The new node's `scales` or `sizes` input has an entry for every axis instead.
    """
    if "axes" not in node.attrs or context.target.newest_opset >= 18:
        return None
    source, sizes = node.inputs[0], walk.optional(node, 3)
    rank, given = context.rank(source), node.inputs[2] if sizes is None else sizes
    every = [op.like(given, [1])] * rank if sizes is None else op.sizes(source)
    for place, axis in enumerate(node.attrs["axes"]):
        every[axis] = op.slice(given, 0, place, place + 1)
    skipped = [None] if sizes is None else [None, None]
    return op.clone(node, source, *skipped, op.shape(*every), axes=None)


def resized_axes(node: gs.Node, op: Formula, context: Context) -> Iterator[ResizedAxis]:
    """Yield the axes that a Resize may change, with their sizes and scales."""
    source, sizes = node.inputs[0], walk.optional(node, 3)
    shape = context.shape(source)
    indices = [axis % len(shape) for axis in node.attrs.get("axes", range(len(shape)))]
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    before = op.shape(*(op.size(source, axis) for axis in indices))
    scales, after = _scales_and_sizes(node, op, before)
    resized = context.shape(node.outputs[0])
    for place, index in enumerate(indices):
        size = resized[index] if isinstance(resized[index], int) else _item(op, after, place)
        scale, region = _item(op, scales, place), None
        if crops:
            roi = op.cast(node.inputs[1], np.float32)
            region = _item(op, roi, place), _item(op, roi, len(indices) + place)
        elif walk.scalar(scale) == 1 or (
            sizes is not None
            and keeps_size(source, node.outputs[0], index, context)
            and "keep_aspect_ratio_policy" not in node.attrs
        ):
            continue
        yield ResizedAxis(index, op.size(source, index), op.shape(size), scale, region)


def keeps_size(source: gs.Tensor, result: gs.Tensor, axis: int, context: Context) -> bool:
    pairs = ((sweep.sizes(source), sweep.sizes(result)) for sweep in context.sizes.sweeps)
    return all(old and new and old[axis] == new[axis] is not None for old, new in pairs)


def _item(op: Formula, vector: gs.Tensor, place: int) -> gs.Tensor:
    return op.slice(vector, 0, place, place + 1)


def _scales_and_sizes(node: gs.Node, op: Formula, before: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
    old, sizes = op.cast(before, np.float32), walk.optional(node, 3)
    if sizes is None:
        return node.inputs[2], op.cast(op.Floor(op.Mul(old, node.inputs[2])), np.int64)
    scales = op.Div(op.cast(sizes, np.float32), old)
    if (policy := node.attrs.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return scales, sizes
    pick = op.ReduceMin if policy == "not_larger" else op.ReduceMax
    scales = op.Expand(pick(scales), op.Shape(scales))
    return scales, op.cast(op.Floor(op.Add(op.Mul(old, scales), 0.5)), np.int64)


def source_coordinates(node: gs.Node, op: Formula, axis: ResizedAxis) -> gs.Tensor:
    """Return the input coordinate that each output element samples along one axis."""
    mode = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    old, new, places = (
        op.cast(t, np.float32) for t in (axis.before, axis.after, op.arange(axis.after))
    )
    last, steps = op.Sub(old, 1.0), op.Max(op.Sub(new, 1.0), 1.0)
    is_single = op.Equal(axis.after, 1)
    if axis.region:
        start, end = axis.region
        extent = op.Mul(op.Sub(end, start), last)
        inner = op.Where(is_single, op.Div(extent, 2.0), op.Div(op.Mul(places, extent), steps))
        return op.Add(op.Mul(start, last), inner)
    if mode == "align_corners":
        return op.Div(op.Mul(places, last), steps)
    if mode == "asymmetric":
        return op.Div(places, axis.scale)
    if mode == "tf_half_pixel_for_nn":
        return op.Div(op.Add(places, 0.5), axis.scale)
    centres = op.Sub(op.Div(op.Add(places, 0.5), axis.scale), 0.5)
    if mode == "half_pixel_symmetric":
        return op.Add(centres, op.Div(op.Sub(old, op.Div(new, axis.scale)), 2.0))
    return op.Where(is_single, 0.0, centres) if mode == "pytorch_half_pixel" else centres


def _rounded(node: gs.Node, op: Formula, places: gs.Tensor) -> gs.Tensor:
    match node.attrs.get("nearest_mode", "round_prefer_floor"):
        case "floor":
            return op.Floor(places)
        case "ceil":
            return op.Ceil(places)
        case "round_prefer_ceil":
            return op.Floor(op.Add(places, 0.5))
    return op.Ceil(op.Sub(places, 0.5))


def _filter(
    node: gs.Node, op: Formula, axis: ResizedAxis, places: gs.Tensor
) -> tuple[gs.Tensor, gs.Tensor]:
    """Return the input indices that each output element interpolates, and their weights."""
    mode, radius = node.attrs["mode"], _RADIUS[node.attrs["mode"]]
    stretch, reach = op.constant([1], np.float32), op.shape(radius)
    if node.attrs.get("antialias"):  # Antialiasing widens the filter when downscaling.
        stretch = op.Min(axis.scale, 1.0)
        # Shape arithmetic should use integers. This bound holds however `after` was rounded.
        widest = op.Mul(
            axis.before, radius * 2 if "keep_aspect_ratio_policy" in node.attrs else radius
        )
        reach = op.Max(op.Div(op.Add(widest, op.Sub(axis.after, 1)), axis.after), radius)
    places = op.Unsqueeze(places, [1])
    offsets = op.Sub(op.arange(op.Mul(reach, 2)), op.Sub(reach, 1))
    taps = op.Add(op.cast(op.Floor(places), np.int64), offsets)
    distance = op.Abs(op.Mul(op.Sub(op.cast(taps, np.float32), places), stretch))
    if mode == "linear":
        weights = op.Relu(op.Sub(1.0, distance))
    else:
        weights = cubic_weight(op, distance, node.attrs.get("cubic_coeff_a", -0.75))
    if node.attrs.get("exclude_outside"):
        weights = op.Where(op.And(op.Greater(taps, -1), op.Less(taps, axis.before)), weights, 0.0)
    return taps, op.Div(weights, op.ReduceSum(weights, [1]))


def cubic_weight(op: Formula, distance: gs.Tensor, a: float) -> gs.Tensor:
    """Return the bicubic interpolation weight (Keys' kernel) at a distance."""
    near = op.polynomial(distance, [a + 2, -(a + 3), 0, 1])
    far = op.polynomial(op.Min(distance, 2.0), [a, -5 * a, 8 * a, -4 * a])
    return op.Where(op.Less(distance, 1.0), near, far)


patch = rewriting(resize_from_gathers)
