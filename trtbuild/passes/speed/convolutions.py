"""Reads the settings of a convolution node, for the passes that write it in a faster form."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.targets.table import HALF


@dataclass(frozen=True)
class Convolution:
    """A 16-bit Conv or ConvTranspose with constant weights.

    The strides, dilations and pads (`before` and `after`) have one item for each spatial axis.
    """

    weight: Array
    bias: Array | None
    groups: int
    strides: Array
    dilations: Array
    before: Array
    after: Array

    @staticmethod
    def of(node: gs.Node) -> Convolution | None:
        """Read a node, or return None unless it is 16-bit with constant weights and pads."""
        data, *operands = (each for each in node.inputs if each.name)
        if not all(isinstance(each, gs.Constant) for each in operands):
            return None
        weight, attrs = operands[0].values, node.attrs
        is_explicit = attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        if not is_explicit or "output_shape" in attrs or len(data.shape or ()) != weight.ndim:
            return None
        if not walk.is_dtype(data, *HALF):
            return None
        ones = [1] * (weight.ndim - 2)
        return Convolution(
            weight,
            operands[1].values if len(operands) > 1 else None,
            attrs.get("group", 1),
            np.array(attrs.get("strides", ones)),
            np.array(attrs.get("dilations", ones)),
            *np.reshape(attrs.get("pads", [0] * 2 * len(ones)), (2, -1)),
        )

    @property
    def kernel(self) -> Array:
        return np.array(self.weight.shape[2:])

    @property
    def is_dilated(self) -> bool:
        return bool(self.dilations.max() > 1)
