"""Finds groups of tensors whose channels can be rescaled together without changing the result."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.precision.layers import Layer

# These ops satisfy f(s * x) = s * f(x) for a positive factor s in each channel.
_HOMOGENEOUS = ("Add", "AveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu")


@dataclass
class Region:
    """A set of tensors that must share SmoothQuant factors, and the layers around them.

    Between convolutions the factors fold into the weights. Before a matmul they need an extra Mul.
    """

    readers: list[Layer] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    tensors: set[str] = field(default_factory=set)
    """The names of the tensors between the writing and the reading convolutions."""
    pools: list[gs.Node] = field(default_factory=list)
    """Global pooling nodes that read the region. A cheap Mul after each undoes the factors."""

    def divide(self, graph: gs.Graph, factors: Array) -> None:
        """Divide the region's channels by `factors`, and compensate in the reading layers."""
        if not self.writers:
            data = self.readers[0].data
            smoothed = Ops(graph, f"{data.name}/smooth").Mul(data, 1 / factors)
            smoothed.name = f"{data.name}/smoothed"
            for layer in self.readers:
                layer.node.inputs[0] = smoothed
        for layer in self.readers:
            weight = np.array(layer.weight, order="C")
            layer.grouped(weight)[...] *= layer.by_input(factors)
            _set_constant(layer.node, 1, weight)
        for layer in self.writers:
            for index, constant in list(enumerate(layer.node.inputs))[1:]:
                shape = [-1] + [1] * (len(constant.shape) - 1)
                _set_constant(layer.node, index, constant.values / factors.reshape(shape))
        for pool in self.pools:
            result, op = pool.outputs[0], Ops(graph, f"{pool.name}/unsmooth")
            pool.outputs[0] = small = gs.Variable(f"{result.name}/smoothed", np.float32)
            spatial = (self.writers[0].weight.ndim - 2) * pool.attrs.get("keepdims", 1)
            op.replace(result, op.Mul(small, factors.reshape([-1] + [1] * spatial)))


def regions_of(graph: gs.Graph, layers: list[Layer]) -> dict[str, Region]:
    """Return the groups of tensors that must share SmoothQuant factors, for the inputs of `layers`.

    Each group is keyed by the name of its first tensor that one of the layers reads.
    """
    fixed = walk.exposed(graph)
    found: dict[str, Region] = {}
    seen: set[str] = set()
    for layer in layers:
        if not layer.is_convolution:
            region = found.setdefault(layer.data.name, Region())
            if not region.writers:
                region.readers.append(layer)
        elif layer.data.name not in seen and (around := _region_around(layer.data, fixed)):
            found[layer.data.name] = around
            seen |= {reader.data.name for reader in around.readers}
    return found


def _region_around(start: gs.Tensor, fixed: set[str]) -> Region | None:
    region, pending = Region(), [start]
    while pending:
        if (tensor := pending.pop()).name in region.tensors:
            continue
        region.tensors.add(tensor.name)
        if tensor.name in fixed or (producer := walk.producer(tensor)) is None:
            return None
        if producer.op in _HOMOGENEOUS:
            pending += producer.inputs
        elif writer := _convolution(producer):
            region.writers.append(writer)
        else:
            return None
        for user in tensor.outputs:
            if user.op in _HOMOGENEOUS:
                pending.append(user.outputs[0])
            elif reader := _convolution(user):
                region.readers.append(reader)
            elif _pools_all_positions(user):
                region.pools.append(user)
            elif user.op != "Shape":
                return None
    broadcasts = len({(len(each.weight), each.weight.ndim) for each in region.writers}) > 1
    return None if broadcasts else region


def _convolution(node: gs.Node) -> Layer | None:
    is_plain = node.op == "Conv" and all(isinstance(t, gs.Constant) for t in node.inputs[1:])
    return Layer.of(node) if is_plain else None


def _pools_all_positions(node: gs.Node) -> bool:
    if node.op != "ReduceMean":
        return node.op in ("GlobalAveragePool", "GlobalMaxPool")
    rank, axes = len(node.inputs[0].shape or ()), walk.axes(node)
    return rank > 2 and axes is not None and sorted(a % rank for a in axes) == [*range(2, rank)]


def _set_constant(node: gs.Node, index: int, values: Array) -> None:
    """Replace a node's constant input with a new tensor, as other nodes may share the old one."""
    old = node.inputs[index]
    name = old.name if len(old.outputs) == 1 else f"{old.name}/{node.name}"
    node.inputs[index] = gs.Constant(name, values)
