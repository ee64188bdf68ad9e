"""Implements the TensorRT plugins of mmdeploy and mmcv, other than NMS, in standard ONNX ops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.known_plugins.definition import Definition, Unsupported

DOMAINS = ("mmdeploy", "mmcv")
_INTERPOLATIONS = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")
_BINS = ("output_height", "output_width")


def _grid_sampler(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    mode = _INTERPOLATIONS[node.attrs.get("interpolation_mode", 0)]
    sampled = op.GridSample(
        *node.inputs,
        mode=mode if op.graph.opset >= 20 or mode == "nearest" else f"bi{mode}",
        padding_mode=_PADDINGS[node.attrs.get("padding_mode", 0)],
        align_corners=node.attrs.get("align_corners", 0),
    )
    return [sampled]


def _require_known_modes(node: gs.Node) -> None:
    for name in ("interpolation_mode", "padding_mode"):
        if node.attrs.get(name, 0) not in (0, 1, 2):
            raise Unsupported(f"the `{name}` of {node.op} is {node.attrs[name]}, not 0, 1 or 2")


def _instance_norm(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    return [op.InstanceNormalization(*node.inputs, epsilon=node.attrs.get("epsilon", 1e-5))]


def _bicubic(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    scales = np.array([1, 1, *_pair(node.attrs["scale_factor"])], np.float32)
    mode = "align_corners" if node.attrs.get("align_corners") else "half_pixel"
    options = {"mode": "cubic", "cubic_coeff_a": -0.75, "coordinate_transformation_mode": mode}
    return [op.Resize(node.inputs[0], None, scales, **options)]


def _require_whole_scales(node: gs.Node) -> None:
    if any(scale % 1 for scale in _pair(node.attrs["scale_factor"])):
        raise Unsupported(f"the plugin {node.op} takes only whole numbers as its `scale_factor`")


def _deformable_convolution(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    if node.op == "MMCVDeformConv2d":
        image, offsets, weight = node.inputs
        operands = [image, weight, offsets]
    else:
        image, offsets, mask, weight = node.inputs[:4]
        operands = [image, weight, offsets, walk.optional(node, 4), mask]
    result = op.DeformConv(
        *operands,
        strides=_pair(node.attrs.get("stride", 1)),
        pads=_pair(node.attrs.get("padding", 0)) * 2,
        dilations=_pair(node.attrs.get("dilation", 1)),
        group=node.attrs.get("groups", 1),
        offset_group=node.attrs.get("deform_groups", 1),
    )
    return [result]


def _pair(value: Any) -> list[Any]:
    """Return an attribute as [height, width]. It may be written as n, [h, w] or [h, h, w, w]."""
    return np.ravel(value)[[0, -1]].tolist()


def _roi_align(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    features, rois = node.inputs
    scale = node.attrs.get("spatial_scale", 1.0)
    return [_pooled(node, op, features, rois, op.slice(rois, 1, 1, 5), scale)]


def _multi_level_roi_align(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    """Pool each region from the level of a feature pyramid that suits the region's size."""
    rois, *pyramid = node.inputs
    low, high = op.slice(rois, 1, 1, 3), op.slice(rois, 1, 3, 5)
    sides = op.Sub(high, low)
    area = op.Mul(op.slice(sides, 1, 0, 1), op.slice(sides, 1, 1, 2))
    size = op.Add(op.Div(op.Sqrt(op.Relu(area)), node.attrs.get("finest_scale", 56)), 1e-6)
    if (factor := node.attrs.get("roi_scale_factor", -1)) > 0:
        centre = op.Mul(op.Add(low, high), 0.5)
        half = op.Sub(op.Mul(op.Add(sides, 1.0), factor / 2), 0.5)
        low, high = op.Sub(centre, half), op.Add(centre, half)
    boxes, result = op.Concat(low, high, axis=1), None
    for level, features in enumerate(pyramid):
        pooled = _pooled(node, op, features, rois, boxes, 1 / node.attrs["featmap_strides"][level])
        is_large_enough = op.Unsqueeze(op.GreaterOrEqual(size, 2**level), [2, 3])
        result = pooled if result is None else op.Where(is_large_enough, pooled, result)
    return [result]


def _pooled(
    node: gs.Node, op: Formula, features: gs.Tensor, rois: gs.Tensor, boxes: gs.Tensor, scale: float
) -> gs.Tensor:
    """Add a RoiAlign of `boxes`. The first column of `rois` says which image each box is in."""
    is_aligned = node.attrs.get("aligned", node.op == "MMCVRoiAlign")
    return op.RoiAlign(
        features,
        boxes,
        op.cast(op.Gather(rois, np.int64(0), axis=1), np.int64),
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
        spatial_scale=float(scale),
        **{name: node.attrs[name] for name in (*_BINS, "sampling_ratio")},
    )


def _require_average_pooling(node: gs.Node) -> None:
    if node.attrs.get("mode", "avg") != "avg" or node.attrs.get("pool_mode", 1) != 1:
        raise Unsupported(f"{node.op} takes a maximum, which ONNX's RoiAlign defines differently")


def _gather_topk(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    data, indices = node.inputs
    axis = 1 if indices.shape is None else len(indices.shape) - 1  # Exporters pass [batch, k].
    return [op.GatherND(data, op.Unsqueeze(op.cast(indices, np.int64), [-1]), batch_dims=axis)]


def _grid_priors(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    """Generate anchor boxes by shifting the base anchors (input 0) to every cell of a grid.

    Inputs 1 and 2 only give the grid's height and width, by their lengths.
    """
    anchors, *sides = node.inputs
    ys, xs = (op.cast(op.arange(op.size(each, 0)), anchors.dtype) for each in sides)
    down = op.Mul(op.Unsqueeze(ys, [1, 2, 3]), [0, node.attrs["stride_h"]] * 2)
    across = op.Mul(op.Unsqueeze(xs, [1, 2]), [node.attrs["stride_w"], 0] * 2)
    return [op.Reshape(op.Add(op.Add(down, across), anchors), [-1, 4])]


def _attention(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    query, key, value = node.inputs[:3]
    scale = op.cast(op.Sqrt(op.cast(op.size(query, 2), np.float32)), query.dtype)
    scores = op.MatMul(op.Div(query, scale), op.Transpose(key, perm=[0, 2, 1]))
    mask = walk.optional(node, 3)
    weights = op.Softmax(scores if mask is None else op.Add(scores, mask), axis=-1)
    return op.MatMul(weights, value), weights


def _deformable_attention(node: gs.Node, op: Formula) -> Sequence[gs.Tensor]:
    """Compute multi-scale deformable attention: a weighted sum of bilinear feature map samples.

    The values are [images, pixels, heads, channels], and the weights are [images, queries, heads,
    levels, points]. It uses Gather, since GridSample would need each level's size at build time.
    """
    values, sizes, starts, places, weights = node.inputs
    images, pixels, heads, channels = (op.size(values, axis) for axis in range(4))
    height, width = (op.cast(op.slice(sizes, 1, i, i + 1), np.float32) for i in (0, 1))
    taps = []
    for column, side in ((1, height), (0, width)):
        place = op.cast(op.Gather(places, np.int64(column), axis=5), np.float32)
        at = op.Sub(op.Mul(place, side), 0.5)
        neighbours = (op.Add(op.Floor(at), step) for step in (0.0, 1.0))
        taps.append([op.linear_tap(at, each, side, np.int64) for each in neighbours])
    image_starts = op.Unsqueeze(op.Mul(op.arange(images), pixels), [1, 2, 3, 4])
    level_starts = op.Add(image_starts, op.Unsqueeze(op.cast(starts, np.int64), [1]))
    table, terms = op.reshape(values, -1, channels), []
    for (y, y_share), (x, x_share) in itertools.product(*taps):
        pixel = op.Add(level_starts, op.Add(op.Mul(y, op.cast(width, np.int64)), x))
        rows = op.Add(op.Mul(pixel, heads), op.Unsqueeze(op.arange(heads), [1, 2]))
        share = op.Mul(op.cast(op.Mul(y_share, x_share), values.dtype), weights)
        samples = op.Mul(op.Gather(table, rows), op.Unsqueeze(share, [5]))
        terms.append(op.ReduceSum(samples, axes=[3, 4], keepdims=0))
    return [op.Reshape(reduce(op.Add, terms), [0, 0, -1])]


_INSTANCE_NORM = Definition(_instance_norm, inputs=[3])
DEFINITIONS = {
    "grid_sampler": Definition(
        _grid_sampler,
        inputs=[2],
        validate=_require_known_modes,
        opset=lambda node: 20 if any(len(t.shape or ()) == 5 for t in node.inputs) else 17,
    ),
    "TRTInstanceNormalization": _INSTANCE_NORM,
    "MMCVInstanceNormalization": _INSTANCE_NORM,
    "TRTBicubicInterpolate": Definition(
        _bicubic, inputs=[1], attributes=["scale_factor"], validate=_require_whole_scales
    ),
    "MMCVDeformConv2d": Definition(_deformable_convolution, inputs=[3], opset=lambda node: 19),
    "MMCVModulatedDeformConv2d": Definition(
        _deformable_convolution, inputs=[4, 5], opset=lambda node: 19
    ),
    "MMCVRoiAlign": Definition(
        _roi_align,
        inputs=[2],
        attributes=[*_BINS, "sampling_ratio"],
        validate=_require_average_pooling,
    ),
    "MMCVMultiLevelRoiAlign": Definition(
        _multi_level_roi_align,
        inputs=range(2, 12),
        attributes=[*_BINS, "sampling_ratio", "featmap_strides"],
        validate=_require_average_pooling,
        needs_fp32=True,
    ),
    "GatherTopk": Definition(_gather_topk, inputs=[2]),
    "GridPriorsTRT": Definition(
        _grid_priors, inputs=[3], attributes=["stride_h", "stride_w"], needs_fp32=True
    ),
    "ScaledDotProductAttentionTRT": Definition(_attention, inputs=[3, 4], outputs=2),
    "MMCVMultiScaleDeformableAttention": Definition(
        _deformable_attention, inputs=[5], needs_fp32=True
    ),
}
