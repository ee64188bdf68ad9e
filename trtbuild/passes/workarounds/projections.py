"""Recognizes a linear layer, whichever op computes it, and gives its weight spare columns."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula

MATMULS = ("Einsum", "Gemm", "MatMul")
SPARE_COLUMNS = 8  # A multiple of this keeps the rows aligned for the tensor cores.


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
        if terms is None or set(terms[3]) != {terms[2], terms[4]}:
            return None
        return Projection(node, terms[3].index(terms[4]))

    @property
    def in_features(self) -> int:
        return int(self.node.inputs[1].shape[1 - self.output_axis])

    @property
    def out_features(self) -> int:
        return int(self.node.inputs[1].shape[self.output_axis])

    @property
    def has_a_constant_weight(self) -> bool:
        """Return False if the weight is quantized or computed, and so cannot be padded."""
        return isinstance(self.node.inputs[1], gs.Constant)

    def with_spare_columns(self, op: Formula, count: int) -> gs.Tensor:
        """Compute the same result with a weight that has `count` more columns, all zero."""
        data, weight = self.node.inputs[:2]
        widths = [(0, count if axis == self.output_axis else 0) for axis in (0, 1)]
        (wide,) = op.clone(self.node, data, np.pad(weight.values, widths), beta=None)
        result = op.slice(wide, -1, 0, self.out_features)
        if (bias := walk.optional(self.node, 2)) is None:
            return result
        beta = self.node.attrs.get("beta", 1)
        return op.Add(result, bias if beta == 1 else op.Mul(bias, op.like(bias, beta)))
