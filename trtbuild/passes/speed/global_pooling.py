"""Averages a large feature map in two steps, as for a squeeze-and-excite block.

One reduction over all pixels has too few results to keep a GPU busy.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_FEWEST_PIXELS = 48 * 48


@rule("GlobalAveragePool", "ReduceMean")
def mean_of_row_means(node: gs.Node, op: Formula, context: Context) -> Replacement:
    image = node.inputs[0]
    if len(image.shape or ()) != 4 or not walk.is_dtype(image, "float16"):
        return None
    axes = walk.axes(node) or []
    if node.op == "ReduceMean" and {axis % 4 for axis in axes} != {2, 3}:
        return None
    if math.prod(context.largest(image)[2:]) < _FEWEST_PIXELS:
        return None
    rows = op.ReduceMean(op.moveaxis(image, 1, -1), axes=[2], keepdims=0)
    means = op.ReduceMean(rows, axes=[1], keepdims=0)
    return op.Unsqueeze(means, axes=[2, 3]) if node.attrs.get("keepdims", 1) else means


split = rewriting(mean_of_row_means)
