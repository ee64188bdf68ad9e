"""Approximates fp16 GELU with a sigmoid, which is faster than erf.

TensorRT fuses GELU into the preceding matmul, and erf doubles the run time of that kernel.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

# x * sigmoid(x * (A + B * x^2)) is within 3e-4 of GELU, as is the erf form after fp16 rounding.
# Another term would be more accurate, but TensorRT would no longer fuse it.
_A, _B = 1.600586, 0.069275


@rule("Gelu")
def gelu_by_sigmoid(node: gs.Node, op: Ops, context: Context) -> Replacement:
    x = node.inputs[0]
    if node.attrs.get("approximate", "none") != "none" or not walk.is_dtype(x, "float16"):
        return None
    return op.Mul(x, op.Sigmoid(_logit(op, x)))


@rule("Add")
def written_out_gelu_by_sigmoid(node: gs.Node, op: Ops, context: Context) -> Replacement:
    """Replace `1 + erf(x / sqrt(2))` with a sigmoid approximation.

    GELU is exported with this expression before opset 20, which added the Gelu op.
    """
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
    """Return the polynomial `p(x)` for which `x * sigmoid(p(x))` approximates GELU.

    An fp16 overflow of x^2 is harmless, because the sigmoid saturates.
    """
    return op.Mul(x, op.Add(op.Mul(op.Mul(x, x), _B), _A))


approximate = rewriting(gelu_by_sigmoid, written_out_gelu_by_sigmoid)
