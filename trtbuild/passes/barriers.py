"""Writes the nodes that make TensorRT end a kernel, or wait for one, and that change no value."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops


def copied(op: Ops, tensor: gs.Tensor) -> gs.Tensor:
    """Pass a tensor through memory, so that no kernel has both its producer and its consumers.

    TensorRT fuses nothing across a scatter. This one writes a spare element, which is then cut off.
    """
    spare = op.constant([0], walk.dtype_of(tensor))
    longer = op.Concat(op.Reshape(tensor, [-1]), spare, axis=0)
    flat = op.Slice(op.ScatterElements(longer, [-1], spare), [0], [-1])
    return op.Reshape(flat, op.Shape(tensor), allowzero=1)


def is_copied(tensor: gs.Tensor) -> bool:
    """Return whether `copied` has been applied to a tensor."""
    readers = tensor.outputs
    for kind in ("Reshape", "Concat"):
        readers = [each for node in readers if node.op == kind for each in node.outputs[0].outputs]
    return any(node.op == "ScatterElements" for node in readers)


def delayed(op: Ops, tensor: gs.Tensor, earlier: gs.Tensor) -> gs.Tensor:
    """Return `tensor` plus a zero that is not known until `earlier` has been written.

    The zero comes from one element of `earlier`, by way of a CumSum, which always has a kernel of
    its own. It is zero even if that element is not finite.
    """
    rank = len(earlier.shape)
    first = op.ReduceMax(op.Slice(earlier, [0] * rank, [1] * rank))
    is_negative = op.Less(op.CumSum(op.Abs(first), np.int64(0)), 0)
    return op.Add(tensor, op.cast(is_negative, walk.dtype_of(tensor)))


def is_a_delay(node: gs.Node | None) -> bool:
    """Return whether a node is the Add that `delayed` ends with."""
    cast = node and node.op == "Add" and walk.producer(node.inputs[1], "Cast")
    test = cast and walk.producer(cast.inputs[0], "Less")
    return bool(test and walk.producer(test.inputs[0], "CumSum"))
