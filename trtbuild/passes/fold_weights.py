"""Constant-folds the nodes whose inputs are all weights.

onnxsim cannot fold these nodes, because it is given the graph without its large weights.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.io.skeleton import LARGEST_INLINE
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

# Folding these ops does not make the weights larger.
_FOLDED = frozenset(
    """Add Cast Concat Div Flatten Identity Mul Neg Pow ReduceL2 ReduceSum Reshape Slice Split Sqrt
    Squeeze Sub Transpose Unsqueeze""".split()
)


def fold(graph: gs.Graph, context: Context) -> None:
    for scope in walk.graphs(graph):
        results = {id(tensor) for tensor in scope.outputs}
        for node in scope.nodes:
            if _is_foldable(node) and not any(id(tensor) in results for tensor in node.outputs):
                values = shapes.evaluate(node, graph.opset, {t.name: t.values for t in node.inputs})
                for tensor in [tensor for tensor in node.outputs if tensor.name in values]:
                    tensor.inputs.clear()
                    tensor.to_constant(np.require(values[tensor.name], requirements="C"))
    walk.tidy(graph)
    rewriting(batch_norm_into_conv)(graph, context)


def _is_foldable(node: gs.Node) -> bool:
    if node.op not in _FOLDED or not all(isinstance(t, gs.Constant) for t in node.inputs):
        return False
    sizes = [tensor.values.size for tensor in node.inputs]
    if node.op in ("Add", "Sub", "Mul", "Div", "Pow"):
        broadcast = np.broadcast_shapes(*(tensor.shape for tensor in node.inputs))
        return math.prod(broadcast) <= max(*sizes, LARGEST_INLINE)
    return node.op != "Cast" or walk.is_float(node.inputs[0])


@rule("BatchNormalization")
def batch_norm_into_conv(node: gs.Node, op: Ops, context: Context) -> Replacement:
    conv = walk.producer(node.inputs[0], "Conv")
    if conv is None or len(node.inputs[0].outputs) > 1 or node.attrs.get("training_mode"):
        return None
    if not all(isinstance(t, gs.Constant) for t in (*conv.inputs[1:], *node.inputs[1:])):
        return None
    weight = conv.inputs[1].values
    bias = conv.inputs[2].values if len(conv.inputs) > 2 else 0.0
    gain, shift, mean, variance = (tensor.values.astype(np.float64) for tensor in node.inputs[1:])
    scale = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return op.Conv(
        conv.inputs[0],
        (weight * scale.reshape(-1, *[1] * (weight.ndim - 1))).astype(weight.dtype),
        ((bias - mean) * scale + shift).astype(weight.dtype),
        **conv.attrs,
    )
