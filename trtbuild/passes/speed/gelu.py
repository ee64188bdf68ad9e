"""GELU in fp16 without erf, which doubles the time of the product that it is fused into."""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

# x sigmoid(x (A + B x²)) is within 3e-4 of GELU. So is the erf form, once fp16 rounds its sum.
# One more term would be closer, but then TensorRT no longer fuses it.
_A, _B = 1.600586, 0.069275


@rule("Gelu")
def gelu_by_sigmoid(node: gs.Node, op: Ops, context: Context) -> Replacement:
    x = node.inputs[0]
    if node.attrs.get("approximate", "none") != "none" or not walk.is_dtype(x, "float16"):
        return None
    return op.Mul(x, op.Sigmoid(_logit(op, x)))


@rule("Add")
def written_out_gelu_by_sigmoid(node: gs.Node, op: Ops, context: Context) -> Replacement:
    """1 + erf(x / sqrt 2), as opsets before 20 have it."""
    erf = next(filter(None, (walk.producer(tensor, "Erf") for tensor in node.inputs)), None)
    if erf is None or not walk.is_dtype(erf.outputs[0], "float16"):
        return None
    scaling = walk.producer(erf.inputs[0], "Div", "Mul")
    if scaling is None or 1 not in map(walk.scalar, node.inputs):
        return None
    factor = walk.scalar(scaling.inputs[1]) or 0
    if not math.isclose(factor, 2 ** (0.5 if scaling.op == "Div" else -0.5), rel_tol=1e-3):
        return None
    return op.Mul(op.Sigmoid(_logit(op, scaling.inputs[0])), 2.0)


def _logit(op: Ops, x: gs.Tensor) -> gs.Tensor:
    """Where the square overflows, the sigmoid is 0 or 1 either way."""
    return op.Mul(x, op.Add(op.Mul(op.Mul(x, x), _B), _A))


approximate = rewriting(gelu_by_sigmoid, written_out_gelu_by_sigmoid)
