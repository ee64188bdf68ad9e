"""Makes an fp32 convolution wait for the other operand of the arithmetic that is fused into it.

TensorRT-RTX's fused kernel reads that operand, such as a residual, without waiting for the kernel
before it. If that is the convolution that writes the operand, as in a ResNet's projection shortcut,
some pixels come out wrong in some calls. This has not been seen in fp16.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.tf32 import PRODUCTS, may_round_to_tf32
from trtbuild.passes.barriers import delayed, is_a_delay
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.workarounds.kernels import ARITHMETIC, CONVS, POINTWISE, POOLS, writers

_LIBRARY_KERNELS = (*PRODUCTS, *POOLS)
"""The ops that TensorRT runs with prebuilt kernels. Those that it generates are waited for."""


@rule(*ARITHMETIC)
def convolution_made_to_wait(node: gs.Node, op: Formula, context: Context) -> Replacement:
    left, right = node.inputs
    if any(is_a_delay(walk.producer(each)) for each in (left, right)):
        return None
    if _may_race(left, right) and context.rank(right):
        return op.clone(node, delayed(op, left, right), right)
    if _may_race(right, left) and context.rank(left):
        return op.clone(node, left, delayed(op, right, left))
    return None


def _may_race(result: gs.Tensor, other: gs.Tensor) -> bool:
    """Return whether a convolution that gives `result` may run right after `other`'s layer."""
    convs = [n for n in writers(result, POINTWISE) if n.op in CONVS and may_round_to_tf32(n)]
    if not convs or not any(each.op in _LIBRARY_KERNELS for each in writers(other)):
        return False
    return not all(_runs_apart(conv, other) for conv in convs)


def _runs_apart(conv: gs.Node, other: gs.Tensor) -> bool:
    """Return whether `conv` runs before `other` is computed, or at least two kernels after it.

    The second holds for an identity shortcut, since the block's other layers run in between.
    """
    between = [tensor for each in writers(conv.inputs[0]) for tensor in each.inputs]
    return _goes_into(conv.outputs[0], [other]) or _goes_into(other, between)


def _goes_into(source: gs.Tensor, tensors: list[gs.Tensor]) -> bool:
    """Return whether any of `tensors` depends on the values of `source`, and not just its shape."""
    return any(each is source for each in walk.upstream(tensors, lambda t: not walk.is_float(t)))


avoid = rewriting(convolution_made_to_wait)
