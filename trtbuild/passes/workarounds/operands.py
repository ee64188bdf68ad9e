"""What a product's operands say about the precision in which a GPU computes it."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.targets.table import HALF


def may_round_to_tf32(node: gs.Node) -> bool:
    is_quantized = any(walk.producer(tensor, "DequantizeLinear") for tensor in node.inputs[:2])
    return walk.is_dtype(node.inputs[0], "float32") and not is_quantized


def is_cast_from_16_bits(tensor: gs.Tensor) -> bool:
    cast = walk.producer(tensor, "Cast")
    return cast is not None and walk.is_dtype(cast.inputs[0], *HALF)
