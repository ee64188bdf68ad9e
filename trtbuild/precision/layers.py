"""The layers that multiply their input by a weight, and which of them quantizing speeds up."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk

_FEWEST_CHANNELS = 8
_FP8_CHANNEL_STEP = 16
_FP8_MOST_TAPS = 32


@dataclass(frozen=True)
class Layer:
    """A Conv, ConvTranspose, Gemm or MatMul with a constant weight."""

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
        """The weight's axis of output channels."""
        return 0 if self.node.op == "Conv" or self.node.attrs.get("transB") else 1

    @property
    def channels(self) -> int:
        """Of the input."""
        groups, _, inputs, _ = self.grouped(self.weight).shape
        return groups * inputs

    def grouped(self, weight: Array) -> Array:
        """A view of a weight like this layer's, as [group, output, input, tap]."""
        groups = self.node.attrs.get("group", 1)
        view = weight.reshape(groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
        return view if self.output_axis == 0 else view.transpose(0, 2, 1, 3)

    def by_input(self, values: Array) -> Array:
        """One number for each input channel, shaped to multiply `grouped`."""
        return values.reshape(self.node.attrs.get("group", 1), 1, -1, 1)

    def obstacle(self, precision: str) -> str | None:
        """Why TensorRT has no faster kernel for this layer."""
        groups, outputs, inputs, taps = self.grouped(self.weight).shape
        if self.channels < _FEWEST_CHANNELS:
            return f"it reads fewer than {_FEWEST_CHANNELS} channels"
        if groups > 1 and (self.node.op == "ConvTranspose" or precision == "fp8"):
            return f"a grouped {self.node.op} has no {precision} kernel"
        if precision == "fp8" and self.is_convolution:
            if inputs % _FP8_CHANNEL_STEP or outputs % _FP8_CHANNEL_STEP:
                return f"fp8 convolutions need channels in steps of {_FP8_CHANNEL_STEP}"
            if taps > _FP8_MOST_TAPS:
                return f"fp8 convolutions take at most {_FP8_MOST_TAPS} taps"
        return None


def layers_of(graph: gs.Graph) -> list[Layer]:
    return [layer for node in graph.nodes if (layer := Layer.of(node))]


def quantizable(graph: gs.Graph, precision: str) -> list[Layer]:
    return [layer for layer in layers_of(graph) if not layer.obstacle(precision)]


def has_qdq(graph: gs.Graph) -> bool:
    return any(node.op == "QuantizeLinear" for node in walk.nodes(graph))
