"""Rewrites RoiAlign and DeformConv as gathers and matmuls, for targets without their plugins."""

from __future__ import annotations

import itertools
from contextlib import AbstractContextManager

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import origins, walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import (
    Context,
    Decline,
    Replacement,
    require_affordable,
    rewriting,
    rule,
)
from trtbuild.records.graph import Origin

# Adaptive samples are over half a pixel apart, so at most this many contribute to one pixel.
_NEARBY_SAMPLES = 6


@rule("RoiAlign")
def roi_align_by_sampling(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if context.target.has("region_plugins"):
        return None
    if node.attrs.get("mode", "avg") != "avg":
        raise Decline(
            "the RoiAlign takes a maximum (`mode=max`), which frameworks define differently"
        )
    features, boxes, _ = node.inputs
    bins = [node.attrs.get(f"output_{side}", 1) for side in ("height", "width")]
    count, (images, channels, height, width) = context.largest(boxes)[0], context.largest(features)
    context.shape(features)
    if (ratio := node.attrs.get("sampling_ratio", 0)) > 0:
        require_affordable(count * channels * bins[0] * bins[1] * ratio**2)
        return _pooled_samples(node, op, context, bins, ratio)
    require_affordable(count * bins[0] * max(channels * width, images * height * _NEARBY_SAMPLES))
    return _pooled_by_matmuls(node, op, context, bins)


def _pooled_samples(
    node: gs.Node, op: Formula, context: Context, bins: list[int], ratio: int
) -> gs.Tensor:
    features, _, images = node.inputs
    with _coordinates(node, op, context):
        taps = []
        for axis, (start, length) in enumerate(_spans(node, op)):
            shares = (np.arange(bins[axis] * ratio, dtype=np.float32) + 0.5) / (bins[axis] * ratio)
            at, size = op.Add(start, op.Mul(length, shares)), _side(op, features, axis)
            is_near = op.cast(_is_near(op, at, size), np.float32)
            pairs = _taps(op, op.clamp(at, 0.0, op.Sub(size, 1.0)), size)
            taps.append(
                [[op.Unsqueeze(t, [2 - axis]) for t in (i, op.Mul(w, is_near))] for i, w in pairs]
            )
        corners = _corners(op, features, op.reshape(op.cast(images, np.int32), -1, 1, 1), taps)
    table = op.reshape(op.moveaxis(features, 1, 3), -1, op.size(features, 1))
    samples = op.reshape(
        _blended(op, table, corners), 0, bins[0], ratio, bins[1], ratio, op.size(features, 1)
    )
    return op.moveaxis(op.ReduceMean(samples, axes=[2, 4], keepdims=0), 3, 1)


def _pooled_by_matmuls(node: gs.Node, op: Formula, context: Context, bins: list[int]) -> gs.Tensor:
    """Compute RoiAlign with adaptive sampling as two matmuls, by row weights and column weights."""
    features, _, images = node.inputs
    count, channels, height, width = op.sizes(features)
    with _coordinates(node, op, context):
        rows, columns = (
            _pixel_weights(op, *span, bins[axis], features, axis)
            for axis, span in enumerate(_spans(node, op))
        )
        is_its_image = op.Equal(
            op.reshape(images, -1, 1, 1, 1), op.Unsqueeze(op.arange(count), [1])
        )
        rows = op.Mul(op.Unsqueeze(rows, [2]), op.cast(is_its_image, np.float32))
    stacked = op.reshape(
        op.moveaxis(features, 1, 2), op.Mul(count, height), op.Mul(channels, width)
    )
    strips = op.MatMul(
        op.cast(op.reshape(rows, 0, bins[0], op.Mul(count, height)), features.dtype), stacked
    )
    strips = op.reshape(strips, 0, op.Mul(channels, bins[0]), width)
    pooled = op.MatMul(strips, op.cast(op.moveaxis(columns, 1, 2), features.dtype))
    return op.moveaxis(op.reshape(pooled, 0, bins[0], channels, bins[1]), 2, 1)


def _pixel_weights(
    op: Formula, start: gs.Tensor, length: gs.Tensor, bins: int, features: gs.Tensor, axis: int
) -> gs.Tensor:
    """Return RoiAlign's weight for each pixel in each output bin, along one spatial axis.

    The result has the shape [box, bin, pixel].
    """
    size, step = _side(op, features, axis), op.reshape(op.Div(length, float(bins)), -1, 1, 1, 1)
    samples = op.Ceil(step)
    starts = op.Add(
        op.reshape(start, -1, 1, 1, 1),
        op.Mul(step, np.arange(bins, dtype=np.float32)[:, None, None]),
    )
    spacing = op.Max(op.Div(step, op.Max(samples, 1.0)), 1e-20)
    pixels = op.Unsqueeze(op.cast(op.arange(op.size(features, 2 + axis)), np.float32), [1])
    first = op.clamp(
        op.Floor(op.Sub(op.Div(op.Sub(op.Sub(pixels, 1.0), starts), spacing), 1.0)),
        0.0,
        op.Sub(samples, 1.0),
    )
    index = op.Add(op.Max(first, 0.0), np.arange(_NEARBY_SAMPLES, dtype=np.float32))
    at = op.Add(starts, op.Mul(op.Add(index, 0.5), spacing))
    counts = op.And(op.Less(index, samples), _is_near(op, at, size))
    weights = op.Relu(op.Sub(1.0, op.Abs(op.Sub(op.clamp(at, 0.0, op.Sub(size, 1.0)), pixels))))
    return op.ReduceSum(
        op.Div(op.Where(counts, weights, 0.0), op.Max(samples, 1.0)), axes=[3], keepdims=0
    )


def _is_near(op: Formula, at: gs.Tensor, size: gs.Tensor) -> gs.Tensor:
    """Test whether the coordinate `at` is inside the feature map or within one pixel of it.

    RoiAlign treats a sample that is further outside as zero.
    """
    return op.And(op.GreaterOrEqual(at, -1.0), op.LessOrEqual(at, size))


def _spans(node: gs.Node, op: Formula) -> list[tuple[gs.Tensor, gs.Tensor]]:
    """Return the (start, length) of a RoiAlign's boxes along y, then x, each as [boxes, 1]."""
    is_centred = node.attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    boxes = op.Mul(op.cast(node.inputs[1], np.float32), node.attrs.get("spatial_scale", 1.0))
    spans = []
    for column in (1, 0):
        start, end = (op.slice(boxes, 1, at, at + 1) for at in (column, column + 2))
        length = op.Sub(end, start)
        spans.append((op.Sub(start, 0.5), length) if is_centred else (start, op.Max(length, 1.0)))
    return spans


@rule("DeformConv")
def deformable_convolution_by_sampling(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if context.target.has("region_plugins") and context.target.imports(node.op):
        return None
    features, weight, offsets = node.inputs[:3]
    if context.rank(features) != 4:
        raise Decline("the DeformConv is not 2-D")
    if not walk.is_static(weight.shape):
        raise Decline("the DeformConv's kernel size is dynamic")
    groups, kernel = node.attrs.get("offset_group", 1), weight.shape[2:]
    count, channels = kernel[0] * kernel[1], weight.shape[1] * node.attrs.get("group", 1)
    images, _, height, width = context.largest(offsets)
    require_affordable(images * height * width * count * channels)
    context.shape(features)
    context.shape(offsets)
    batch, _, height, width = op.sizes(offsets)
    with _coordinates(node, op, context):
        shifts = op.reshape(op.cast(offsets, np.float32), batch, groups, count, 2, height, width)
        taps = []
        for axis, places in enumerate(np.indices(kernel, np.float32).reshape(2, -1, 1, 1)):
            stride, dilation = (
                node.attrs.get(name, [1, 1])[axis] for name in ("strides", "dilations")
            )
            centres = op.Mul(op.cast(op.positions(offsets, 2 + axis), np.float32), float(stride))
            grid = op.Add(centres, places * dilation - node.attrs.get("pads", [0, 0])[axis])
            at = op.Add(grid, op.Gather(shifts, np.int64(axis), axis=3))
            taps.append(_taps(op, at, _side(op, features, axis)))
        planes = op.reshape(
            op.cast(op.arange(op.Mul(batch, groups)), np.int32), batch, groups, 1, 1, 1
        )
        corners = _corners(op, features, planes, taps)
    grouped = op.reshape(features, batch, groups, channels // groups, -1)
    samples = _blended(op, op.reshape(op.moveaxis(grouped, 2, 3), -1, channels // groups), corners)
    if mask := walk.optional(node, 4):
        samples = op.Mul(samples, op.reshape(mask, batch, groups, count, height, width, 1))
    columns = op.reshape(op.moveaxis(samples, 5, 2), batch, channels * count, height, width)
    flat = op.reshape(weight, weight.shape[0], weight.shape[1] * count, 1, 1)
    return op.Conv(
        columns, flat, *filter(None, [walk.optional(node, 3)]), group=node.attrs.get("group", 1)
    )


def _coordinates(node: gs.Node, op: Formula, context: Context) -> AbstractContextManager[None]:
    """Return a context manager that marks the nodes added inside it to be kept in fp32.

    It is for nodes that compute pixel coordinates, for which fp16 is too imprecise.
    """
    origin = context.origins.get(node.name, Origin()).model_copy(update={"needs_fp32": True})
    return origins.given(op.graph, context.origins, origin)


def _side(op: Formula, features: gs.Tensor, axis: int) -> gs.Tensor:
    return op.cast(op.size(features, 2 + axis), np.float32)


def _taps(op: Formula, at: gs.Tensor, size: gs.Tensor) -> list[list[gs.Tensor]]:
    """Return the (index, linear interpolation weight) of the two pixels around coordinate `at`.

    A pixel outside the image has the weight 0.
    """
    below = op.Floor(at)
    return [op.linear_tap(at, pixel, size, np.int32) for pixel in (below, op.Add(below, 1.0))]


def _corners(
    op: Formula, features: gs.Tensor, planes: gs.Tensor, taps: list[list[list[gs.Tensor]]]
) -> list[tuple[gs.Tensor, gs.Tensor]]:
    """Return the (flat pixel index, bilinear weight) of the four pixels around each sample."""
    height, width = (op.cast(op.size(features, axis), np.int32) for axis in (2, 3))
    return [
        (op.Add(op.Mul(op.Add(op.Mul(planes, height), y), width), x), op.Mul(y_weight, x_weight))
        for (y, y_weight), (x, x_weight) in itertools.product(*taps)
    ]


def _blended(
    op: Formula, table: gs.Tensor, corners: list[tuple[gs.Tensor, gs.Tensor]]
) -> gs.Tensor:
    terms = [
        op.Mul(op.Gather(table, rows), op.Unsqueeze(op.cast(weights, table.dtype), [-1]))
        for rows, weights in corners
    ]
    return op.Add(op.Add(*terms[:2]), op.Add(*terms[2:]))


patch = rewriting(roi_align_by_sampling, deformable_convolution_by_sampling)
