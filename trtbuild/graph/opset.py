"""Moves a graph to a newer opset."""

from __future__ import annotations

import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs

from trtbuild.errors import first_line
from trtbuild.graph import skeleton, walk

_PLUGINS = "trtbuild.plugins"  # the converter passes over other domains, but not over unknown ops


class OpsetError(Exception):
    """Some op has no form in the other opset."""


def convert(graph: gs.Graph, opset: int) -> None:
    if graph.opset == opset:
        return
    draft = skeleton.copy(graph)
    for node in walk.nodes(draft):
        if not node.domain and not onnx.defs.has(node.op):
            node.domain = _PLUGINS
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
