"""Keeps a convolution's output from shrinking to a single pixel at a profile's min shape.

Once TensorRT-RTX 1.6 has run a stack of strided convolutions at such a shape, that execution
context gives NaN at every other shape. The bug is in the kernels that it specializes for the first
shape. Computing one extra column, and slicing it off, avoids that shape.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule


@rule("Conv")
def extra_output_column(node: gs.Node, op: Ops, context: Context) -> Replacement:
    result, kernel = node.outputs[0], (node.inputs[1].shape or [])[2:]
    if set(kernel) <= {1} or (result.shape and walk.is_static(result.shape[2:])):
        return None
    shapes = [shape for trace in context.sizes.at_min_and_max() if (shape := trace.shape(result))]
    pixels = [(shape[0], math.prod(shape[2:])) for shape in shapes]
    if (1, 1) not in pixels or all(each == 1 for _, each in pixels):
        return None
    if node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Decline("the convolution uses `auto_pad`")
    pads = list(node.attrs.get("pads", [0, 0] * len(kernel)))
    pads[-1] += node.attrs.get("strides", [1])[-1]
    wider = op.Conv(*node.inputs, **node.attrs | {"pads": pads, "auto_pad": None})
    return op.Slice(wider, [0], [-1], [len(kernel) + 1])


avoid = rewriting(extra_output_column)
