"""Has a decoder's 16-bit products sum in 32 bits.

TensorRT may keep the sums of an fp16 product in fp16, and over the layers of a deep decoder that
error outgrows the tolerance. Casts around a product ask for wider sums. Only the Einsums of
`share_weights` get them, since around a MatMul they make the plan hold its weight in fp32.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context
from trtbuild.records.generation import CACHE


def widen(graph: gs.Graph, context: Context) -> None:
    if not any(spec.kind == CACHE for spec in context.inputs):
        return
    for node in [each for each in graph.nodes if _has_an_fp16_weight(each)]:
        op = Ops(graph, f"{node.name}/wide")
        operands = [op.Cast(each, to=TensorProto.FLOAT) for each in node.inputs]
        product = op.Einsum(*operands, **node.attrs)
        op.replace(node.outputs[0], op.cast(product, np.float16))
        context.changes["sums in fp32"] += 1
    walk.tidy(graph)
    shapes.infer(graph)


def _has_an_fp16_weight(node: gs.Node) -> bool:
    weight = walk.optional(node, 1) if node.op == "Einsum" else None
    return isinstance(weight, gs.Constant) and walk.is_dtype(weight, np.float16)
