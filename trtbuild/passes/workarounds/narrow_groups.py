"""Merges the groups of a convolution that TensorRT-RTX would compute wrongly at a second shape.

With 3 to 8 input channels in a group, as in a ResNeXt or a RegNet, a plan is right at the first
shape that it runs. A larger one may then give garbage, or an illegal memory access.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.groups import merged_groups
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule

_FAULTY_WIDTHS, _SAFE_WIDTH = range(3, 9), 16
_FILTER_BLOCK = 8  # The faulty kernel is chosen only if a group's filters are a multiple of this.


@rule("Conv")
def groups_merged(node: gs.Node, op: Formula, context: Context) -> Replacement:
    data, weight, *bias = node.inputs
    groups, shape = node.attrs.get("group", 1), list(weight.shape or ())
    if groups == 1 or len(shape) != 4 or not walk.is_static(shape):
        return None
    filters, width, *kernel = shape
    is_sliding = max(kernel) > 1 and max(node.attrs.get("strides", [1])) == 1
    if width not in _FAULTY_WIDTHS or filters // groups % _FILTER_BLOCK or not is_sliding:
        return None
    if walk.is_static(context.shape(data)):
        return None
    if (values := walk.constant(weight)) is None:
        raise Decline("the weight is computed or quantized, so its groups cannot be merged")
    wide_enough = (n for n in range(2, groups) if groups % n == 0 and n * width >= _SAFE_WIDTH)
    count = next(wide_enough, groups)
    return op.clone(node, data, merged_groups(values, groups, count), *bias, group=groups // count)


avoid = rewriting(groups_merged)
