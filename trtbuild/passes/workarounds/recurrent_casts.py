"""Separates an fp32 GRU, LSTM or RNN from a preceding cast from 16 bits.

TensorRT-RTX 1.6 and 1.7 fold that cast into the loop's matmul, lose the slicing by time step, and
fail the build. Two negations in between prevent the folding and change no value. Mainline TensorRT
compiles loops with the same compiler, so it gets the workaround too.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.tf32 import is_cast_from_16_bits
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_SEEN_THROUGH = "Div Flatten Identity Mul Reshape Slice Squeeze Transpose Unsqueeze".split()


@rule("GRU", "LSTM", "RNN")
def recurrent_input_negated_twice(node: gs.Node, op: Formula, context: Context) -> Replacement:
    steps, *others = node.inputs
    if not walk.is_dtype(steps, np.float32) or not _is_widened(steps):
        return None
    return op.clone(node, op.Neg(op.Neg(steps)), *others)


def _is_widened(tensor: gs.Tensor) -> bool:
    if producer := walk.producer(tensor, *_SEEN_THROUGH):
        return any(map(_is_widened, producer.inputs))
    return is_cast_from_16_bits(tensor)


avoid = rewriting(recurrent_input_negated_twice)
