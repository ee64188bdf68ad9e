"""Moves the selection of one token in front of the per-token layers that precede it.

A classifier reads only one token of its last layer, whose MLP would otherwise run on all tokens.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_ELEMENTWISE = frozenset("Add Cast Div Erf Gelu Mul Pow Relu Sigmoid Sub Tanh".split())


@rule("Gather")
def token_selected_before_matmuls(node: gs.Node, op: Ops, context: Context) -> Replacement:
    source, index = node.inputs
    rank = len(source.shape or ())
    axis = node.attrs.get("axis", 0) % (rank or 1)
    if walk.scalar(index) is None or index.shape or axis >= rank - 1 or source.shape[axis] == 1:
        return None
    region = _only_feeding(node, op.graph, axis, rank)
    if not any(each.op == "MatMul" for each in region):
        return None
    narrowed: dict[int, gs.Tensor] = {}

    def row_of(tensor: gs.Tensor) -> gs.Tensor:
        its_axis = axis - rank + len(tensor.shape)
        if id(tensor) not in narrowed:
            is_broadcast = its_axis < 0 or tensor.shape[its_axis] == 1
            narrowed[id(tensor)] = (
                tensor if is_broadcast else op.Gather(tensor, [walk.scalar(index)], axis=its_axis)
            )
        return narrowed[id(tensor)]

    for each in region:
        count = len(each.inputs) if each.op in _ELEMENTWISE else 1
        operands = [*map(row_of, each.inputs[:count]), *each.inputs[count:]]
        result = narrowed[id(each.outputs[0])] = op.node(each.op, *operands, **each.attrs)
        if each.name in context.origins:
            context.origins[result.inputs[0].name] = context.origins[each.name]
    return op.Squeeze(row_of(source), axes=[axis])


def _only_feeding(selection: gs.Node, scope: gs.Graph, axis: int, rank: int) -> list[gs.Node]:
    """Return the nodes that could run on just the token that the Gather `selection` picks.

    These nodes treat each token independently, and nothing else uses their outputs. They are
    returned in graph order.
    """
    region, members = [], {id(selection)}
    results = {id(tensor) for graph in walk.graphs(scope) for tensor in graph.outputs}
    length = selection.inputs[0].shape[axis]
    for node in reversed(scope.nodes):
        if len(node.outputs) != 1 or id(result := node.outputs[0]) in results or not result.outputs:
            continue
        is_private = all(id(user) in members for user in result.outputs)
        if is_private and _is_row_wise(node, axis - rank, length):
            region.append(node)
            members.add(id(node))
    return region[::-1]


def _is_row_wise(node: gs.Node, axis: int, length: object) -> bool:
    """Return whether a node treats each token along `axis` independently of the others.

    `axis` is negative (counted from the end), and `length` is the number of tokens.
    """
    shapes = [tensor.shape for tensor in (*node.outputs, *node.inputs)]
    if node.domain or None in shapes or length is None or len(shapes[0]) < -axis:
        return False
    if node.op in _ELEMENTWISE:
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis]
        return sizes[0] == length and all(size in (1, length) for size in sizes)
    if shapes[0][axis] != length or not all(isinstance(t, gs.Constant) for t in node.inputs[1:]):
        return False
    if node.op == "MatMul":
        return len(shapes[2]) == 2
    is_norm = node.op in ("LayerNormalization", "RMSNormalization")
    return is_norm and node.attrs.get("axis", -1) in (-1, len(shapes[0]) - 1)


hoist = rewriting(token_selected_before_matmuls)
