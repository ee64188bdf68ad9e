"""Predicts which of TensorRT-RTX's kernels writes a tensor, by looking past the ops that fuse."""

from __future__ import annotations

from collections.abc import Collection

import onnx_graphsurgeon as gs

from trtbuild.graph import walk

CONVS = ("Conv", "ConvTranspose")
POOLS = ("AveragePool", "MaxPool")
ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_ACTIVATIONS = "Clip Elu Erf Gelu HardSigmoid HardSwish LeakyRelu PRelu Relu Sigmoid Softplus Tanh"
POINTWISE = (*ARITHMETIC, *_ACTIVATIONS.split(), "BatchNormalization", "Identity", "Neg")
VIEWS = ("Concat", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def writers(tensor: gs.Tensor, fused: Collection[str] = (*POINTWISE, *VIEWS)) -> list[gs.Node]:
    """Return the nearest nodes that compute floats for `tensor`, apart from the `fused` ops."""

    def has_a_kernel(each: gs.Tensor) -> bool:
        return bool(each.inputs) and each.inputs[0].op not in fused

    found = filter(has_a_kernel, walk.upstream([tensor], has_a_kernel))
    return [each.inputs[0] for each in found if walk.is_float(each)]
