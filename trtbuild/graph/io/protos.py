"""Traverses an ONNX ModelProto as it was read from a file, without graphsurgeon."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx.external_data_helper import uses_external_data


def constants(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Return every constant tensor, including those in attributes and subgraphs."""
    tensors = list(model.graph.initializer)
    for node in (node for scope in (model.graph, *model.functions) for node in nodes(scope)):
        for attribute in node.attribute:
            tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
            tensors += attribute.g.initializer
    return tensors


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Return the constant tensors that are stored in external files."""
    return list(filter(uses_external_data, constants(model)))


def nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Yield each node of a graph and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)
