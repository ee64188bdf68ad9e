"""A MatMul that sums nothing becomes a Mul.

A GPU rounds a product's fp32 operands to TF32, which holds integers only up to 2048. Rotary
embeddings multiply positions by frequencies in just this way.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.workarounds.operands import may_round_to_tf32


@rule("MatMul")
def outer_product(node: gs.Node, op: Ops, context: Context) -> Replacement:
    column, row = (list(tensor.shape or ()) for tensor in node.inputs)
    is_outer = min(len(column), len(row)) > 1 and 1 in (column[-1], row[-2])
    return op.Mul(*node.inputs) if is_outer and may_round_to_tf32(node) else None


avoid = rewriting(outer_product)
