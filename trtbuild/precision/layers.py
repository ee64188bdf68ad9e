"""Finds the matmuls and convolutions with constant weights, and those that are worth quantizing."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.precision import formats
from trtbuild.recipe.precision import Precision

_FEWEST_CHANNELS = 8
_FP8_CHANNEL_STEP = 16
_FP8_MOST_TAPS = 32
_INT4_BLOCKS = (128, 64)
_INT4_CLIPS = (1, 0.9, 0.8, 0.7)  # These fractions of a block's largest weight are tried.
_VOCABULARY = 16  # A layer with this many outputs per input is taken to be an LM head.


@dataclass(frozen=True)
class Layer:
    """Wraps a Conv, ConvTranspose, Gemm or MatMul node that has a constant weight."""

    node: gs.Node

    @staticmethod
    def of(node: gs.Node) -> Layer | None:
        if node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or node.domain:
            return None
        data, weight = node.inputs[:2]
        if not isinstance(data, gs.Variable) or not isinstance(weight, gs.Constant):
            return None
        is_plain = "Conv" in node.op or (len(weight.shape) == 2 and not node.attrs.get("transA"))
        is_usable = is_plain and weight.values.size and walk.is_dtype(weight, np.float32)
        return Layer(node) if is_usable else None

    @property
    def data(self) -> gs.Tensor:
        return self.node.inputs[0]

    @property
    def weight(self) -> Array:
        return self.node.inputs[1].values

    @property
    def is_convolution(self) -> bool:
        return "Conv" in self.node.op

    @property
    def output_axis(self) -> int:
        """Return the weight's axis of output channels."""
        return 0 if self.node.op == "Conv" or self.node.attrs.get("transB") else 1

    @property
    def channels(self) -> int:
        """Return the number of input channels."""
        groups, _, inputs, _ = self.grouped(self.weight).shape
        return groups * inputs

    def grouped(self, weight: Array) -> Array:
        """View an array shaped like the weight as [group, output, input, kernel position]."""
        groups = self.node.attrs.get("group", 1)
        view = weight.reshape(groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
        return view if self.output_axis == 0 else view.transpose(0, 2, 1, 3)

    def by_input(self, values: Array) -> Array:
        """Reshape one value per input channel so that it broadcasts against `grouped`."""
        return values.reshape(self.node.attrs.get("group", 1), 1, -1, 1)

    @property
    def block(self) -> int | None:
        """Return the int4 block size: how many input channels share a scale.

        Return None if no supported size divides the number of input channels.
        """
        return next((size for size in _INT4_BLOCKS if self.channels % size == 0), None)

    def by_input_and_output(self, weight: Array) -> Array:
        """Reshape a weight to a matrix with one column per output channel."""
        return np.moveaxis(weight, self.output_axis, -1).reshape(-1, weight.shape[self.output_axis])

    def like_the_weight(self, matrix: Array) -> Array:
        """Reshape a matrix from `by_input_and_output` back to the weight's shape."""
        shape = np.moveaxis(self.weight, self.output_axis, -1).shape
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), -1, self.output_axis))

    def scales(self, precision: Precision) -> Array:
        """Return the weight's quantization scales, as [blocks of input channels, output channels].

        In int8 and fp8 there is only one block, and so one scale per output channel.
        """
        matrix = self.by_input_and_output(self.weight)
        if precision != Precision.INT4:
            return formats.scale_for(np.abs(matrix).max(0, keepdims=True), precision)
        blocks = matrix.reshape(-1, self.block or 1, matrix.shape[1])
        return np.concatenate([_least_squares_scales(each) for each in blocks])

    def obstacle(self, precision: Precision) -> str | None:
        """Return why this layer should not be quantized, such as a missing kernel, or None."""
        groups, outputs, inputs, taps = self.grouped(self.weight).shape
        if precision == Precision.INT4:
            if self.is_convolution:
                return "TensorRT has int4 weights only in matmuls"
            if self.block is None:
                return f"its {inputs} inputs do not divide into blocks of 128 or 64"
            if outputs % 2:
                return "it has an odd number of outputs, and int4 packs them in pairs"
            if outputs >= _VOCABULARY * inputs:
                return "it scores a vocabulary, where 4 bits change the chosen token most"
        if self.channels < _FEWEST_CHANNELS:
            return f"it reads fewer than {_FEWEST_CHANNELS} channels"
        if groups > 1 and (self.node.op == "ConvTranspose" or precision == Precision.FP8):
            return f"a grouped {self.node.op} has no {precision} kernel"
        if precision == Precision.FP8 and self.is_convolution:
            if inputs % _FP8_CHANNEL_STEP or outputs % _FP8_CHANNEL_STEP:
                return f"fp8 convolutions need channels in steps of {_FP8_CHANNEL_STEP}"
            if taps > _FP8_MOST_TAPS:
                return f"fp8 convolutions take at most {_FP8_MOST_TAPS} taps"
        return None


def _least_squares_scales(block: Array) -> Array:
    lowest, highest = formats.code_range(Precision.INT4)
    largest = np.maximum(block.max(0), block.min(0) * (highest / lowest))
    options = np.array([formats.scale_for(largest * clip, Precision.INT4) for clip in _INT4_CLIPS])
    errors = [
        np.square(np.rint(block / s).clip(lowest, highest) * s - block).sum(0) for s in options
    ]
    return np.take_along_axis(options, np.argmin(errors, 0)[None], 0)


def layers_of(graph: gs.Graph) -> list[Layer]:
    return [layer for node in graph.nodes if (layer := Layer.of(node))]


def quantizable(graph: gs.Graph, precision: Precision) -> list[Layer]:
    return [layer for layer in layers_of(graph) if not layer.obstacle(precision)]


def has_qdq(graph: gs.Graph) -> bool:
    return any(node.op == "QuantizeLinear" for node in walk.nodes(graph))
