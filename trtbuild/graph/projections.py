"""Recognizes a linear layer, whichever op computes it, and changes the layout of its weight."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops

MATMULS = ("Einsum", "Gemm", "MatMul")
_CONVERSIONS = ("Cast", "DequantizeLinear", "QuantizeLinear")
_LEADING_AXES = "abcdefghij"


@dataclass(frozen=True)
class Projection:
    """A node that multiplies the last axis of its first input by a matrix of a fixed shape."""

    node: gs.Node
    output_axis: int
    """The axis of the weight that becomes the last axis of the result."""

    @staticmethod
    def of(node: gs.Node) -> Projection | None:
        if node.op not in MATMULS or len(node.inputs) < 2 or not walk.is_float(node.inputs[1]):
            return None
        shape = node.inputs[1].shape
        if not walk.is_static(shape) or len(shape) != 2:
            return None
        if node.op != "Einsum":
            return Projection(node, 0 if node.attrs.get("transB") else 1)
        terms = re.fullmatch(r"(.*)(\w),(\w\w)->\1(\w)", node.attrs["equation"].replace(" ", ""))
        if terms is None:
            return None
        leading, summed, weight, kept = terms.groups()
        if set(weight) != {summed, kept} or summed in leading + kept:
            return None
        return Projection(node, weight.index(kept))

    @property
    def in_features(self) -> int:
        return int(self.node.inputs[1].shape[1 - self.output_axis])

    @property
    def out_features(self) -> int:
        return int(self.node.inputs[1].shape[self.output_axis])

    @property
    def data(self) -> gs.Tensor:
        """The layer's input, before any Cast or Q/DQ."""
        return _unconverted(self.node.inputs[0])

    @property
    def has_a_stored_weight(self) -> bool:
        """Whether the weight is a constant, which may be cast or quantized on its way."""
        return isinstance(_unconverted(self.node.inputs[1]), gs.Constant)

    @property
    def is_quantized_in_blocks(self) -> bool:
        source = walk.producer(self.node.inputs[1], "DequantizeLinear")
        return source is not None and bool(source.attrs.get("block_size"))

    @property
    def can_have_spare_columns(self) -> bool:
        weight = self.node.inputs[1]
        parts = weight.inputs[0].inputs if self.is_quantized_in_blocks else [weight]
        return all(isinstance(each, gs.Constant) for each in parts)

    def with_spare_columns(self, op: Ops, count: int) -> gs.Tensor:
        """Compute the same result with a weight that has `count` more columns."""
        data, weight = self.node.inputs[:2]
        widths = [(0, count if axis == self.output_axis else 0) for axis in (0, 1)]
        if self.is_quantized_in_blocks:
            source = weight.inputs[0]
            # The last column is repeated, since TensorRT refuses a scale of zero.
            parts = (np.pad(each.values, widths, "edge") for each in source.inputs)
            padded = op.DequantizeLinear(*parts, **source.attrs)
        else:
            padded = np.pad(weight.values, widths)
        wide = op.node(self.node.op, data, padded, **self.node.attrs | {"beta": None})
        result = op.Slice(wide, [0], [self.out_features], [-1])
        if (bias := walk.optional(self.node, 2)) is None:
            return result
        beta = self.node.attrs.get("beta", 1)
        return op.Add(result, bias if beta == 1 else op.Mul(bias, beta))


def projections(graph: gs.Graph) -> Iterator[tuple[gs.Graph, Projection]]:
    """Yield each linear layer with a stored weight, and the graph or subgraph that it is in."""
    for scope in list(walk.graphs(graph)):
        for projection in filter(None, map(Projection.of, list(scope.nodes))):
            if projection.has_a_stored_weight:
                yield scope, projection


class WeightTransposer:
    """Transposes stored weights. Layers that share a weight still share it afterwards.

    The new weights are views, so no values are copied until the graph is saved or run.
    """

    def __init__(self) -> None:
        self._done: dict[tuple[int, str], gs.Tensor] = {}

    def __call__(self, tensor: gs.Tensor, op: Ops) -> gs.Tensor:
        """Return a stored weight's transpose, cast and quantized as the weight is."""
        if len(tensor.shape or ()) != 2:  # This is a scale or a zero point for each channel.
            return tensor
        is_constant = isinstance(tensor, gs.Constant)
        key = 0 if is_constant else id(op.graph), tensor.name
        if key in self._done:
            return self._done[key]
        if is_constant:
            result = gs.Constant(f"{tensor.name}/transposed", tensor.values.T)
        else:
            node = tensor.inputs[0]
            axis = {} if node.op == "Cast" else {"axis": 1 - node.attrs.get("axis", 1) % 2}
            result = op.node(node.op, *(self(t, op) for t in node.inputs), **node.attrs | axis)
        self._done[key] = result
        return result


def equation_for(data: gs.Tensor) -> str:
    """Return the Einsum equation of a linear layer on `data` whose weight is [out, in]."""
    leading = _LEADING_AXES[: len(data.shape) - 1]
    return f"{leading}k,nk->{leading}n"


def write_transposed(node: gs.Node, weight: gs.Tensor, op: Ops) -> None:
    """Make a MatMul or an Einsum compute its layer from `weight`, which is [out, in]."""
    data = node.inputs[0]
    if data.shape and not walk.is_dtype(weight, "bfloat16"):  # ONNX's Einsum has no bfloat16.
        node.op, node.attrs = "Einsum", {"equation": equation_for(data)}
    else:
        node.op, node.attrs, weight = "MatMul", {}, op.Transpose(weight, perm=[1, 0])
    node.inputs[1] = weight


def with_plain_matmuls(graph: gs.Graph) -> gs.Graph:
    """Return the graph with `write_transposed` undone, so that each such layer is one MatMul.

    onnxruntime would copy such a weight to transpose it, and the analyses look for MatMuls.
    """
    if all(_transposed_weight(node) is None for node in walk.nodes(graph)):
        return graph
    graph, transposed = skeleton.copy(graph), WeightTransposer()
    for scope in walk.graphs(graph):
        for node in list(scope.nodes):
            if (weight := _transposed_weight(node)) is not None:
                node.op, node.attrs = "MatMul", {}
                node.inputs[1] = transposed(weight, Ops(scope, f"{node.name}/plain"))
    walk.tidy(graph)
    return graph


def _transposed_weight(node: gs.Node) -> gs.Tensor | None:
    """Return the stored weight of a layer in a form of `write_transposed`, or else None."""
    if node.op == "Gemm" or (layer := Projection.of(node)) is None:
        return None
    weight = node.inputs[1]
    if node.op == "Einsum":
        # An Einsum may broadcast an inner size of 1, which a MatMul cannot.
        is_transposed = layer.output_axis == 0 and layer.in_features > 1
    elif transpose := walk.producer(weight, "Transpose"):
        is_transposed, weight = transpose.attrs.get("perm") != [0, 1], transpose.inputs[0]
    else:
        return None
    is_stored = weight.shape is not None and isinstance(_unconverted(weight), gs.Constant)
    return weight if is_transposed and is_stored else None


def _unconverted(tensor: gs.Tensor) -> gs.Tensor:
    while node := walk.producer(tensor, *_CONVERSIONS):
        tensor = node.inputs[0]
    return tensor
