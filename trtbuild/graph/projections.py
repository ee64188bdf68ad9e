"""Recognizes a linear layer, whichever op computes it, and transposes or pads its weight."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
    def weight(self) -> gs.Tensor:
        """The layer's weight, before any Cast or Q/DQ."""
        return _unconverted(self.node.inputs[1])

    @property
    def is_weight_only(self) -> bool:
        """Whether the weight is quantized, and the input is not."""
        data, weight = (walk.producer(t, "DequantizeLinear") for t in self.node.inputs[:2])
        return data is None and weight is not None

    @property
    def can_have_spare_columns(self) -> bool:
        return _can_be_padded(self.node.inputs[1], self.output_axis)

    def with_spare_columns(self, op: Ops, count: int, to: Any = None) -> gs.Tensor:
        """Compute the same result with a weight that has `count` more columns.

        If `to` is a dtype, the result is cast to it before the spare columns are cut off.
        """
        data, weight = self.node.inputs[:2]
        padded = _padded(weight, op, self.output_axis, count)
        wide = op.node(self.node.op, data, padded, **self.node.attrs | {"beta": None})
        result = op.Slice(wide if to is None else op.cast(wide, to), [0], [self.out_features], [-1])
        if (bias := walk.optional(self.node, 2)) is None:
            return result
        beta = self.node.attrs.get("beta", 1)
        return op.Add(result, bias if beta == 1 else op.Mul(bias, beta))


def projections(graph: gs.Graph) -> Iterator[tuple[gs.Graph, Projection]]:
    """Yield each linear layer with a stored weight, and the graph or subgraph that it is in."""
    for scope in list(walk.graphs(graph)):
        for projection in filter(None, map(Projection.of, list(scope.nodes))):
            if isinstance(projection.weight, gs.Constant):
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
            axis = {} if node.op == "Cast" else {"axis": 1 - _quantized_axis(node)}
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


def _can_be_padded(weight: gs.Tensor, axis: int) -> bool:
    """Return whether a weight and its scales are constants, with no blocks along `axis`."""
    if (node := walk.producer(weight, *_CONVERSIONS)) is None:
        return isinstance(weight, gs.Constant)
    if node.attrs.get("block_size") and _quantized_axis(node) == axis:
        return False
    return all(_can_be_padded(each, axis) for each in node.inputs)


def _padded(tensor: gs.Tensor, op: Ops, axis: int, count: int, mode: Any = "constant") -> gs.Tensor:
    """Return a stored weight with `count` more items along `axis`, cast and quantized as before."""
    if isinstance(tensor, gs.Constant):
        widths = [(0, count * (each == axis)) for each in range(tensor.values.ndim)]
        return op.constant(np.pad(tensor.values, widths, mode))
    node = tensor.inputs[0]
    source, *scales = node.inputs
    # The last scale and zero point are repeated, since TensorRT refuses a scale of zero.
    if node.attrs.get("block_size"):
        scales = [_padded(each, op, axis, count, "edge") for each in scales]
    elif scales and _quantized_axis(node) == axis and math.prod(scales[0].shape) > 1:
        scales = [_padded(each, op, 0, count, "edge") for each in scales]
    return op.node(node.op, _padded(source, op, axis, count, mode), *scales, **node.attrs)


def _quantized_axis(node: gs.Node) -> int:
    return int(node.attrs.get("axis", 1)) % 2


def _unconverted(tensor: gs.Tensor) -> gs.Tensor:
    while node := walk.producer(tensor, *_CONVERSIONS):
        tensor = node.inputs[0]
    return tensor
