"""Finds Relu outputs that can be shifted to use all 256 int8 values and not only 128.

The convolution before the Relu subtracts half the range in its bias, Q's saturation does the Relu's
work, and the next layers add the half back in their biases. No op is added, so everything still
fuses.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from trtbuild.graph import walk

HALF = 128  # This is half of the 256 int8 values.
HEADROOM = 1.1
"""The clipping threshold grows by this factor, since finer steps favour a wider range."""


@dataclass(frozen=True)
class Rectified:
    """Describes a Relu whose output can be shifted to use all of int8, and the convs around it."""

    relu: gs.Node
    writer: gs.Node
    """The convolution whose bias applies the shift."""
    readers: list[gs.Node]
    """The convolutions that read the shifted tensor."""
    residual_convs: list[gs.Node]
    """The convolutions whose output is added to the shifted tensor."""


def find(
    tensor: gs.Tensor, is_quantized: Callable[[gs.Node, gs.Tensor], bool], fixed: Collection[str]
) -> Rectified | None:
    """Return the nodes that must change to shift a Relu's output into the full int8 range.

    Return None unless every reader of `tensor` can undo the shift in a bias. The tensors named in
    `fixed` must keep their values.
    """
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
    # After the shift, a convolution's zero padding would stand for the middle of the range.
    can_undo = all(_has_a_fixed_bias(each) and not walk.pads(each) for each in readers)
    return Rectified(relu, writer, readers, residual_convs) if can_undo else None


def _branch(
    add: gs.Node, is_quantized: Callable[[gs.Node, gs.Tensor], bool], fixed: Collection[str]
) -> gs.Node | None:
    """Return the convolution whose output goes only into this Add, or None."""
    sources = (walk.producer(each, "Conv") for each in add.inputs if not is_quantized(add, each))
    return next(
        (m for m in sources if m and _has_one_user(m, fixed) and _has_a_fixed_bias(m)), None
    )


def _has_one_user(node: gs.Node, fixed: Collection[str]) -> bool:
    return len(node.outputs[0].outputs) == 1 and node.outputs[0].name not in fixed


def _has_a_fixed_bias(node: gs.Node) -> bool:
    return node.op == "Conv" and all(isinstance(t, gs.Constant) for t in node.inputs[1:] if t.name)
