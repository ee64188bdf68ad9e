"""Moves a graph to another opset."""

from __future__ import annotations

import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs

from trtbuild.errors import first_line
from trtbuild.graph.skeleton import Skeleton, overwrite


class OpsetError(Exception):
    """Some op has no form in the other opset."""


def convert(graph: gs.Graph, opset: int) -> None:
    if graph.opset == opset:
        return
    skeleton = Skeleton.of(graph)
    try:
        model = onnx.version_converter.convert_version(skeleton.model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise OpsetError(first_line(error).split("failed: ")[-1]) from error
    overwrite(graph, Skeleton(model, skeleton.weights).to_graph())
