"""Says where a GPU rounds to TF32, the format in which it multiplies fp32 matrices by default."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.targets.table import HALF

PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
DROPPED_BITS = 13  # fp32 has 23 mantissa bits, and TF32 has 10.


def may_round_to_tf32(node: gs.Node) -> bool:
    """Return whether a matmul or convolution has fp32 operands that are not quantized."""
    is_quantized = any(walk.producer(tensor, "DequantizeLinear") for tensor in node.inputs[:2])
    return walk.is_dtype(node.inputs[0], "float32") and not is_quantized


def is_cast_from_16_bits(tensor: gs.Tensor) -> bool:
    """Return whether an fp32 tensor comes from 16 bits, so that TF32 holds it exactly."""
    cast = walk.producer(tensor, "Cast")
    return cast is not None and walk.is_dtype(cast.inputs[0], *HALF)
