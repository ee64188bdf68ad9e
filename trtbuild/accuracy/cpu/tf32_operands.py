"""Models how a GPU rounds the operands of fp32 matmuls and convolutions to TF32.

TF32 has the mantissa of fp16. So a layer that is kept in fp32 is less exact than it is on a CPU.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.graph.tf32 import DROPPED_BITS, PRODUCTS, is_cast_from_16_bits, may_round_to_tf32

_SPLITTER = np.float32(2**DROPPED_BITS + 1)
_LARGEST = np.float32(1e34)  # A larger value, such as a mask's, would overflow as it is rounded.


def with_tf32_operands(graph: gs.Graph) -> gs.Graph:
    """Return the graph with the operands of its fp32 matmuls and convolutions rounded to TF32."""
    if not any(map(_rounds, graph.nodes)):
        return graph
    graph, rounded = skeleton.copy(graph), {}
    for node in list(filter(_rounds, graph.nodes)):
        for index, operand in enumerate(list(node.inputs[:2])):
            if operand.name not in rounded:
                rounded[operand.name] = _rounded(Ops(graph, f"{operand.name}/tf32"), operand)
            node.inputs[index] = rounded[operand.name]
    walk.tidy(graph)
    shapes.infer(graph)
    return graph


def _rounds(node: gs.Node) -> bool:
    if node.op not in PRODUCTS or len(node.inputs) < 2 or not may_round_to_tf32(node):
        return False
    is_depthwise = node.attrs.get("group", 1) > 1 and list(node.inputs[1].shape or [0, 0])[1] == 1
    return not is_depthwise and not all(map(is_cast_from_16_bits, node.inputs[:2]))


def _rounded(op: Ops, tensor: gs.Tensor) -> gs.Tensor:
    """Round to the nearest TF32 value. For a variable, this is Veltkamp's splitting."""
    if isinstance(tensor, gs.Constant):
        half = np.uint32(1 << (DROPPED_BITS - 1))
        bits = (tensor.values.view(np.uint32) + half) >> DROPPED_BITS << DROPPED_BITS
        fits = np.abs(tensor.values) < _LARGEST
        return op.constant(np.where(fits, bits.view(np.float32), tensor.values))
    scaled = op.Mul(tensor, _SPLITTER)
    nearest = op.Sub(scaled, op.Sub(scaled, tensor))
    return op.Where(op.Less(op.Abs(tensor), _LARGEST), nearest, tensor)
