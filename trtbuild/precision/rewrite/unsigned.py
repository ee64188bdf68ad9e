"""Lets a Relu's result use all 256 codes of a signed int8, where it would use 128.

The convolution before it subtracts half the range in its bias, Q's saturation does the Relu's work,
and the layers after it add that half back in theirs. No op is added, so everything still fuses.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from trtbuild.graph import walk

HALF = 128  # codes
HEADROOM = 1.1
"""Finer steps move the best place to clip outwards."""


@dataclass(frozen=True)
class Rectified:
    relu: gs.Node
    writer: gs.Node
    """The convolution whose bias shifts it."""
    readers: list[gs.Node]
    """The convolutions that read it."""
    residual_convs: list[gs.Node]
    """Those whose result it is added to."""


def find(
    tensor: gs.Tensor, is_quantized: Callable[[gs.Node, gs.Tensor], bool], fixed: Collection[str]
) -> Rectified | None:
    """None unless all its users quantize it and can undo a shift. `fixed` names must not move."""
    pool = walk.producer(tensor, "MaxPool")
    relu = walk.producer(pool.inputs[0] if pool else tensor, "Relu")
    if relu is None or tensor.name in fixed or (pool and not _has_one_user(relu, fixed)):
        return None
    producer = walk.producer(relu.inputs[0])
    writer = producer and (
        _branch(producer, is_quantized, fixed) if producer.op == "Add" else producer
    )
    if not (producer and writer and _has_one_user(producer, fixed) and _has_a_fixed_bias(writer)):
        return None
    readers = [user for user in tensor.outputs if user.op == "Conv"]
    adds = [user for user in tensor.outputs if user.op == "Add"]
    residual_convs = [branch for add in adds if (branch := _branch(add, is_quantized, fixed))]
    others = [user for user in tensor.outputs if user.op != "Shape"]
    if len(readers) + len(residual_convs) < len(others) or not all(
        is_quantized(u, tensor) for u in others
    ):
        return None
    # Padding is zeros, which would then stand for the middle of the range.
    can_undo = all(_has_a_fixed_bias(each) and not walk.pads(each) for each in readers)
    return Rectified(relu, writer, readers, residual_convs) if can_undo else None


def _branch(
    add: gs.Node, is_quantized: Callable[[gs.Node, gs.Tensor], bool], fixed: Collection[str]
) -> gs.Node | None:
    """The convolution whose result goes straight into an Add, and nowhere else."""
    sources = (walk.producer(each, "Conv") for each in add.inputs if not is_quantized(add, each))
    return next(
        (m for m in sources if m and _has_one_user(m, fixed) and _has_a_fixed_bias(m)), None
    )


def _has_one_user(node: gs.Node, fixed: Collection[str]) -> bool:
    return len(node.outputs[0].outputs) == 1 and node.outputs[0].name not in fixed


def _has_a_fixed_bias(node: gs.Node) -> bool:
    return node.op == "Conv" and all(isinstance(t, gs.Constant) for t in node.inputs[1:] if t.name)
