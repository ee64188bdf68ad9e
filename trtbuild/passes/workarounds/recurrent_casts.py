"""Keeps a cast from 16 bits away from the input of an fp32 GRU, LSTM or RNN.

TensorRT-RTX 1.6 and 1.7 fold that cast into the loop's matrix product, lose the slicing by step,
and fail the build. Two negations in between stop that, and change no value. Mainline compiles
loops with the same compiler, so it gets them too.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.workarounds.tf32 import is_cast_from_16_bits

_SEEN_THROUGH = "Div Flatten Identity Mul Reshape Slice Squeeze Transpose Unsqueeze".split()


@rule("GRU", "LSTM", "RNN")
def steps_negated_twice(node: gs.Node, op: Formula, context: Context) -> Replacement:
    steps, *others = node.inputs
    if not walk.is_dtype(steps, np.float32) or not _is_widened(steps):
        return None
    return op.again(node, op.Neg(op.Neg(steps)), *others)


def _is_widened(tensor: gs.Tensor) -> bool:
    if maker := walk.producer(tensor, *_SEEN_THROUGH):
        return any(map(_is_widened, maker.inputs))
    return is_cast_from_16_bits(tensor)


avoid = rewriting(steps_negated_twice)
