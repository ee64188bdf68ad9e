"""Converts a graph to a newer ONNX opset."""

from __future__ import annotations

import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs

from trtbuild.errors import Key, ModelError, first_line
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.sizes import shapes

# ONNX's converter fails on an unknown op in the standard domain, but skips other domains.
_PLUGINS = "trtbuild.plugins"
_HALF_A_PIXEL_ON = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


class OpsetError(Exception):
    """An op in the graph cannot be converted to the requested opset."""


def convert(graph: gs.Graph, opset: int) -> None:
    """Convert a graph to this opset in place, or raise OpsetError."""
    if graph.opset == opset:
        return
    draft = skeleton.copy(graph)
    for node in walk.nodes(draft):
        if not node.domain and not onnx.defs.has(node.op, graph.opset):
            node.domain = _PLUGINS
        if node.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            _replace_tf_half_pixel(node)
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
    """Convert a graph to at least this opset, or raise a ModelError that names `purpose`."""
    if graph.opset >= opset:
        return
    try:
        convert(graph, opset)
    except OpsetError as error:
        raise ModelError(
            f"{purpose} needs opset {opset}, but converting the graph failed: {error}",
            fix=f"export the model at opset {opset} or later",
            key=key,
        ) from error
    shapes.infer(graph)


def _replace_tf_half_pixel(resize: gs.Node) -> None:
    """Replace the Resize mode `tf_half_pixel_for_nn`, which opset 13 removed.

    That mode samples half a pixel later than `half_pixel` does.
    """
    rounding = _HALF_A_PIXEL_ON.get(resize.attrs.get("nearest_mode", "round_prefer_floor"))
    if rounding and resize.attrs.get("mode", "nearest") == "nearest":
        resize.attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)
    else:  # Hide the node from the converter. The `resize` pass rewrites it later.
        resize.domain = _PLUGINS
