"""Keeps TensorRT-RTX from fusing arithmetic into an fp32 convolution where that kernel would race.

The fused kernel reads the other operand, such as a residual, without waiting for the kernel before
it. If that is the convolution that writes the operand, as in a ResNet's projection shortcut, some
pixels come out wrong in some calls. This has not been seen in fp16.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.tf32 import PRODUCTS, may_round_to_tf32
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.repairs import copied

_LIBRARY_KERNELS = (*PRODUCTS, "AveragePool", "MaxPool")
"""The ops that TensorRT runs with prebuilt kernels. Those that it generates are waited for."""
_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_ACTIVATIONS = "Clip Elu Erf Gelu HardSigmoid HardSwish LeakyRelu PRelu Relu Sigmoid Softplus Tanh"
_POINTWISE = (*_ARITHMETIC, *_ACTIVATIONS.split(), "BatchNormalization", "Identity", "Neg")
_VIEWS = ("Concat", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


@rule(*_ARITHMETIC)
def copy_of_a_convolution(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Copy the convolution's result, since nothing is fused across a copy.

    Other arithmetic for the same value, such as `a - (-b)`, would be fused too.
    """
    left, right = node.inputs
    if _may_race(left, right):
        return op.clone(node, copied(op, left), right)
    if _may_race(right, left):
        return op.clone(node, left, copied(op, right))
    return None


def _may_race(result: gs.Tensor, other: gs.Tensor) -> bool:
    """Return whether the convolution that gives `result` may run right after `other`'s layer."""
    conv = _fusable_conv(result)
    if conv is None or not may_round_to_tf32(conv):
        return False
    if not any(each.op in _LIBRARY_KERNELS and each is not conv for each in _last_kernels(other)):
        return False
    # An identity shortcut is safe, since the block's other layers must run in between.
    between = [tensor for each in _last_kernels(conv.inputs[0]) for tensor in each.inputs]
    earlier = walk.upstream(between, lambda each: not walk.is_float(each))
    return not any(each is other for each in earlier)


def _fusable_conv(tensor: gs.Tensor) -> gs.Node | None:
    """Return the convolution that computes `tensor`, apart from scales, shifts and activations.

    Return None if a second node reads its result, since the result is then written out first.
    """
    if sum(reader.op != "Shape" for reader in tensor.outputs) > 1:
        return None
    if node := walk.producer(tensor, *_POINTWISE):
        variables = [each for each in node.inputs if isinstance(each, gs.Variable) and each.name]
        return _fusable_conv(variables[0]) if len(variables) == 1 else None
    return walk.producer(tensor, "Conv", "ConvTranspose")


def _last_kernels(tensor: gs.Tensor) -> Iterator[gs.Node]:
    """Yield the nearest nodes before `tensor` that are sure to have a kernel of their own."""

    def has_a_kernel(each: gs.Tensor) -> bool:
        return bool(each.inputs) and not walk.producer(each, *_POINTWISE, *_VIEWS)

    found = filter(has_a_kernel, walk.upstream([tensor], has_a_kernel))
    return (each.inputs[0] for each in found if walk.is_float(each))


avoid = rewriting(copy_of_a_convolution)
