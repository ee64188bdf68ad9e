"""Keeps TensorRT-RTX from fusing an Add into an fp32 convolution where the fused kernel would race.

That kernel reads the Add's other operand, the residual, without waiting for the kernel before it.
If that is the convolution that writes the residual, as in a ResNet's projection shortcut, some
pixels come out wrong in some calls. Convolutions in fp16 do not have this fault.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.tf32 import PRODUCTS, may_round_to_tf32
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_LIBRARY_KERNELS = (*PRODUCTS, "AveragePool", "MaxPool")
"""The ops that TensorRT runs with prebuilt kernels. Those that it generates are waited for."""
_SCALINGS = ("Add", "BatchNormalization", "Div", "Mul", "Sub")
_ACTIVATIONS = "Clip Elu Erf Gelu HardSigmoid HardSwish LeakyRelu PRelu Relu Sigmoid Softplus Tanh"
_VIEWS = "Concat Identity Reshape Slice Split Squeeze Transpose Unsqueeze"
_MAY_NEED_NO_KERNEL = {*_SCALINGS, *_ACTIVATIONS.split(), *_VIEWS.split()}


@rule("Add")
def sum_as_a_difference(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Write `a + b` as `a - (-b)`, which gives the same number, and which is not fused."""
    left, right = node.inputs
    if _may_race(left, right) or _may_race(right, left):
        return op.Sub(left, op.Neg(right))
    return None


def _may_race(result: gs.Tensor, residual: gs.Tensor) -> bool:
    """Return whether the convolution that gives `result` may run right after `residual`'s layer."""
    conv = _scaled_conv(result)
    if conv is None or not may_round_to_tf32(conv):
        return False
    if not any(each.op in _LIBRARY_KERNELS for each in _last_kernels(residual)):
        return False
    # An identity shortcut is safe, since the block's other layers must run in between.
    between = [tensor for each in _last_kernels(conv.inputs[0]) for tensor in each.inputs]
    earlier = walk.upstream(between, lambda each: not walk.is_float(each))
    return not any(each is residual for each in earlier)


def _scaled_conv(tensor: gs.Tensor) -> gs.Node | None:
    """Return the convolution that computes `tensor`, apart from constant scales and shifts.

    Return None if a second node reads its result, since TensorRT then fuses nothing into it.
    """
    if sum(reader.op != "Shape" for reader in tensor.outputs) > 1:
        return None
    if (node := walk.producer(tensor, *_SCALINGS)) and len(_variables(node)) == 1:
        return _scaled_conv(_variables(node)[0])
    return walk.producer(tensor, "Conv", "ConvTranspose")


def _last_kernels(tensor: gs.Tensor) -> Iterator[gs.Node]:
    """Yield the nearest nodes before `tensor` that are sure to have a kernel of their own."""
    for each in walk.upstream([tensor], lambda each: _has_a_kernel(each.inputs[0])):
        if (node := walk.producer(each)) and _has_a_kernel(node) and walk.is_float(each):
            yield node


def _has_a_kernel(node: gs.Node) -> bool:
    is_a_difference = node.op == "Sub" and len(_variables(node)) == 2
    return is_a_difference or node.op not in _MAY_NEED_NO_KERNEL


def _variables(node: gs.Node) -> list[gs.Tensor]:
    return [each for each in node.inputs if isinstance(each, gs.Variable)]


avoid = rewriting(sum_as_a_difference)
