"""Represents a graph as a "skeleton": a ModelProto with its large weights kept outside it.

Shape inference, onnxsim, the checker and the version converter all copy the model that they are
given, and protobuf is limited to 2 GB. In a skeleton, the large constants are plain inputs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper
from onnx_graphsurgeon.logger import G_LOGGER

from trtbuild.data import Array, Arrays
from trtbuild.graph import walk

LARGEST_INLINE = 1024  # elements

# graphsurgeon prints warnings about bfloat16 and fp8 tensors, although it handles them correctly.
G_LOGGER.severity, G_LOGGER.colors = G_LOGGER.ERROR, False


@dataclass(frozen=True)
class Skeleton:
    model: onnx.ModelProto
    weights: Arrays

    @classmethod
    def of(cls, graph: gs.Graph) -> Skeleton:
        weights: Arrays = {}
        body = _graph_proto(graph, weights, suffix="")
        body.input.extend(weight_info(name, values) for name, values in weights.items())
        opsets = {entry.domain: entry.version for entry in graph.import_domains or ()}
        used = {node.domain for node in walk.nodes(graph) if node.domain}
        versions = {"": graph.opset} | {domain: opsets.get(domain, 1) for domain in sorted(used)}
        imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        model = helper.make_model(helper.make_graph([], "main", [], []), opset_imports=imports)
        model.graph.CopyFrom(body)
        model.producer_name = "trtbuild"
        model.ir_version = max(7, helper.find_min_ir_version_for(imports, ignore_unknown=True))
        return cls(model, weights)

    def to_graph(self) -> gs.Graph:
        graph = gs.import_onnx(self.model)
        for tensor in graph.inputs:
            if tensor.name in self.weights:
                tensor.to_constant(self.weights[tensor.name])
        graph.inputs = [tensor for tensor in graph.inputs if isinstance(tensor, gs.Variable)]
        for node in list(walk.nodes(graph)):
            if node.op == "Constant" and (values := _constant_value(node)) is not None:
                node.outputs[0].to_constant(values)
                node.outputs.clear()
        walk.tidy(graph)
        return graph

    def with_initializers(
        self, initializers: list[onnx.TensorProto], fed: Iterable[str] = ()
    ) -> onnx.ModelProto:
        """Return a copy of the ModelProto in which `initializers` replace the weight inputs.

        The weights named in `fed` stay graph inputs, for the caller to feed at run time.
        """
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.input[len(model.graph.input) - len(self.weights) :]
        model.graph.input.extend(weight_info(name, self.weights[name]) for name in fed)
        for initializer in initializers:
            model.graph.initializer.add().CopyFrom(initializer)
        return model

    def whole(self) -> onnx.ModelProto:
        """Return an ordinary ModelProto that contains all the weights."""
        model = self.with_initializers([])
        for name, values in self.weights.items():
            model.graph.initializer.add().CopyFrom(numpy_helper.from_array(values, name))
        return model


def copy(graph: gs.Graph) -> gs.Graph:
    """Return a copy of the graph that shares only the weight arrays with the original."""
    return Skeleton.of(graph).to_graph()


def overwrite(graph: gs.Graph, other: gs.Graph) -> None:
    """Replace the contents of `graph`, in place, with those of `other`."""
    graph.nodes, graph.inputs, graph.outputs = other.nodes, list(other.inputs), list(other.outputs)
    graph.opset, graph.import_domains = other.opset, other.import_domains


def weight_info(name: str, values: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, walk.onnx_dtype(values.dtype), values.shape)


def external(name: str, values: Array, **place: object) -> onnx.TensorProto:
    """Return a TensorProto that refers to external data at the given location."""
    tensor = onnx.TensorProto(name=name, data_type=walk.onnx_dtype(values.dtype), dims=values.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def value_info(tensor: gs.Tensor) -> onnx.ValueInfoProto:
    dtype = walk.dtype_of(tensor)
    if dtype is None or getattr(tensor, "type", "tensor_type") != "tensor_type":
        return helper.make_empty_tensor_value_info(tensor.name)
    return helper.make_tensor_value_info(tensor.name, walk.onnx_dtype(dtype), tensor.shape)


def node_proto(node: gs.Node, weights: Arrays, inputs: list[str]) -> onnx.NodeProto:
    outputs = [tensor.name for tensor in node.outputs]
    proto = helper.make_node(node.op, inputs, outputs, node.name, domain=node.domain or None)
    for name, value in node.attrs.items():
        if isinstance(value, gs.Graph):
            value = _graph_proto(value, weights, suffix=f"@{node.name}/{name}")
        elif isinstance(value, gs.Constant):
            value = numpy_helper.from_array(value.values)
        empty = isinstance(value, list | tuple) and not value
        kind = onnx.AttributeProto.INTS if empty else None
        proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return proto


def _graph_proto(graph: gs.Graph, weights: Arrays, suffix: str) -> onnx.GraphProto:
    """Convert a graph to a GraphProto, collecting its large constants in `weights`.

    A subgraph gets a copy of each small constant, named with `suffix`, because ONNX's shape
    inference cannot see the values of an outer scope.
    """
    inline: Arrays = {}

    def name_of(tensor: gs.Tensor) -> str:
        if not isinstance(tensor, gs.Constant):
            return tensor.name
        if tensor.values.size > LARGEST_INLINE:
            weights[tensor.name] = tensor.values
            return tensor.name
        name = tensor.name.removesuffix(suffix) + suffix
        inline[name] = tensor.values
        return name

    proto = onnx.GraphProto(name=graph.name or "graph")
    proto.input.extend(map(value_info, graph.inputs))
    outputs = {tensor.name for tensor in graph.outputs}
    made = set()
    for node in graph.nodes:
        proto.node.append(node_proto(node, weights, [name_of(tensor) for tensor in node.inputs]))
        made |= {tensor.name for tensor in node.outputs}
        inner = (value_info(t) for t in node.outputs if t.name and t.name not in outputs)
        proto.value_info.extend(info for info in inner if info.HasField("type"))
    for index, tensor in enumerate(graph.outputs):
        info = value_info(tensor)
        if isinstance(tensor, gs.Constant) and not suffix:
            inline[tensor.name] = tensor.values
        elif suffix and tensor.name not in made:  # A subgraph's output must come from its nodes.
            info.name = f"{suffix}/output_{index}"
            proto.node.append(helper.make_node("Identity", [name_of(tensor)], [info.name]))
        proto.output.append(info)
    proto.initializer.extend(numpy_helper.from_array(v, name) for name, v in inline.items())
    return proto


def _constant_value(node: gs.Node) -> Array | None:
    ((kind, value),) = node.attrs.items()
    if isinstance(value, gs.Constant):
        return value.values
    if kind.startswith(("value_int", "value_float")):
        return np.array(value, np.int64 if "int" in kind else np.float32)
    return None
