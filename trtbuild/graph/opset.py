"""Moves a graph to a newer opset."""

from __future__ import annotations

import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs

from trtbuild.errors import Key, ModelError, first_line
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.sizes import shapes

_PLUGINS = "trtbuild.plugins"  # the converter passes over other domains, but not over unknown ops
_HALF_A_PIXEL_ON = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


class OpsetError(Exception):
    """Some op has no form in the other opset."""


def convert(graph: gs.Graph, opset: int) -> None:
    if graph.opset == opset:
        return
    draft = skeleton.copy(graph)
    for node in walk.nodes(draft):
        if not node.domain and not onnx.defs.has(node.op, graph.opset):
            node.domain = _PLUGINS
        if node.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            _without_tensorflows_centres(node)
    old = skeleton.Skeleton.of(draft)
    try:
        model = onnx.version_converter.convert_version(old.model, opset)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise OpsetError(first_line(error).split("failed: ")[-1]) from error
    skeleton.overwrite(graph, skeleton.Skeleton(model, old.weights).to_graph())
    for node in walk.nodes(graph):
        if node.domain == _PLUGINS:
            node.domain = None


def raise_to(graph: gs.Graph, opset: int, purpose: str, key: Key) -> None:
    if graph.opset >= opset:
        return
    try:
        convert(graph, opset)
    except OpsetError as error:
        raise ModelError(
            f"{purpose} needs opset {opset}, which this graph cannot reach: {error}",
            fix=f"export the model at opset {opset} or later",
            key=key,
        ) from error
    shapes.infer(graph)


def _without_tensorflows_centres(resize: gs.Node) -> None:
    """Opset 13 dropped that mode, whose places are half a pixel after those of `half_pixel`."""
    rounding = _HALF_A_PIXEL_ON.get(resize.attrs.get("nearest_mode", "round_prefer_floor"))
    if rounding and resize.attrs.get("mode", "nearest") == "nearest":
        resize.attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)
    else:  # the pass `resize` writes it out, once the converter has passed over it
        resize.domain = _PLUGINS
