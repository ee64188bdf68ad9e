"""Gives static shapes to NonMaxSuppression and the box filtering in an object detection model.

A tensor whose length depends on data is padded to its maximum length, and paired with a count of
its real entries. Each op on such a tensor is then rewritten so that the padding has no effect.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import origins, walk
from trtbuild.graph.cost import MATMULS_AND_CONVS
from trtbuild.graph.formula import Formula
from trtbuild.graph.io import skeleton
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.passes.patches.fixed_lengths import counts, row_ops, selections
from trtbuild.passes.patches.fixed_lengths.padded import Padded, PaddedCall, Value
from trtbuild.passes.profile_sizes import ProfileSizes
from trtbuild.records.graph import Origin, shape_output_name

NMS = "NonMaxSuppression"
_RULES = row_ops.RULES | selections.RULES | counts.RULES
_LAYERS = (*MATMULS_AND_CONVS, "BatchNormalization", "Relu", "RoiAlign", "Flatten")


def patch(graph: gs.Graph, context: Context) -> None:
    """Give static shapes to a graph that has a NonMaxSuppression."""
    if found := [node for node in walk.nodes(graph) if node.op == NMS]:
        _pad_or_decline(graph, context, found, "NMS with fixed shapes")


def patch_thresholded_topk(graph: gs.Graph, context: Context) -> None:
    """Pad a selection such as `x[x > t]` that comes before or after a TopK, as for keypoints."""
    nonzeros = [node for node in graph.nodes if node.op == "NonZero"]
    rankings = [node for node in graph.nodes if node.op == "TopK"]
    is_ranked = nonzeros and any(
        walk.producer(tensor, earlier)
        for later, earlier in ((rankings, "NonZero"), (nonzeros, "TopK"))
        for tensor in walk.upstream([each for node in later for each in node.inputs])
    )
    # With an NMS left in the graph, `patch` has declined already.
    if is_ranked and not any(node.op == NMS for node in walk.nodes(graph)):
        _pad_or_decline(graph, context, nonzeros, "threshold and top-k with fixed shapes")


def _pad_or_decline(graph: gs.Graph, context: Context, found: list[gs.Node], change: str) -> None:
    """Pad every data-dependent length. If any cannot be, decline the nodes in `found` instead."""
    draft = skeleton.copy(graph)
    rewriting(shortcut_for_no_boxes)(draft, context)
    try:
        _pad(draft, context)
    except Decline as reason:
        context.changes.clear()
        for node in found:
            context.decline(node, str(reason))
        return
    context.changes[change] += 1
    walk.tidy(draft)
    skeleton.overwrite(graph, draft)
    shapes.infer(graph)


@rule("If")
def shortcut_for_no_boxes(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Remove the If with which torchvision's `batched_nms` returns early if it has no boxes."""
    empty, other = (walk.branch(node, taken) for taken in (True, False))
    test = walk.producer(node.inputs[0], "Equal")
    copied = (walk.producer(each, "Identity") for each in empty.outputs)
    results = [
        walk.constant(m.inputs[0] if m else t) for m, t in zip(copied, empty.outputs, strict=True)
    ]
    is_shortcut = (
        test is not None
        and walk.scalar(test.inputs[1]) == 0
        and walk.producer(test.inputs[0], "ReduceProd", "Size")
        and all(each is not None and not each.size for each in results)
    )
    return op.paste(other) if is_shortcut and any(n.op == NMS for n in other.nodes) else None


def _pad(graph: gs.Graph, context: Context) -> None:
    if any(node.op == NMS for body in list(walk.graphs(graph))[1:] for node in body.nodes):
        raise Decline("the NonMaxSuppression is inside an If or a Loop")
    context.sizes = ProfileSizes(skeleton.copy(graph), context.inputs, context.profiles)
    values: dict[int, Value] = {}
    for node in list(graph.nodes):
        reads_padded = any(id(tensor) in values for tensor in walk.operands(node))
        if node.op not in (NMS, "NonZero") and not reads_padded:
            continue
        operands = [values.get(id(each), each) if each.name else None for each in node.inputs]
        call = PaddedCall(node, Formula(graph, f"{node.name}/padded"), context, operands)
        origin = context.origins.get(node.name, Origin())
        origin = origin.model_copy(update={"needs_fp32": node.op not in _LAYERS})
        with origins.given(graph, context.origins, origin):
            results = _rewritten(call)
        for old, new in zip(node.outputs, results, strict=True):
            if isinstance(new, gs.Tensor):
                call.op.replace(old, call.op.Identity(new))
            else:
                values[id(old)] = new
    outputs = [_outputs(graph, each, values.get(id(each)), context) for each in graph.outputs]
    graph.outputs = [each[0] for each in outputs] + [t for each in outputs for t in each[1:]]


def _rewritten(call: PaddedCall) -> list[Value]:
    node = call.node
    result: Value | list[Value] | None = counts.computed(call)
    if result is None and node.op in _RULES and not node.domain:
        result = _RULES[node.op](call)
    if result is None:
        raise call.unsupported()
    return result if isinstance(result, list) else [result]


def _outputs(
    graph: gs.Graph, old: gs.Variable, value: Value | None, context: Context
) -> list[gs.Variable]:
    """Return the graph outputs that replace the output `old`, whose rewritten form is `value`.

    A tensor that was padded to a fixed length gives two outputs: the padded data, and its shape
    without the padding.
    """
    if value is None or isinstance(value, gs.Tensor):
        return [old]
    op, name = Formula(graph, f"{old.name}/output"), old.name
    results = {name: value.masked(op, 0) if isinstance(value, Padded) else value.tensor}
    if isinstance(value, Padded):
        results[shape_output_name(name)] = op.cast(op.shape(*value.sizes(op)), np.int32)
        context.changes[f"`{name}` is padded, and `{shape_output_name(name)}` holds its shape"] += 1
    old.name += "/varying"
    outputs = [gs.Variable(name, each.dtype, each.shape) for name, each in results.items()]
    for output, result in zip(outputs, results.values(), strict=True):
        op.replace(output, op.Identity(result))
    return outputs
