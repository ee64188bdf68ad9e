"""Makes fully masked attention rows give the same result in 16 bits as in fp32.

In fp32, adding a "mild" mask value such as -1e4 to a whole row keeps the differences between its
scores, so Softmax ignores the mask. An "absorbing" value such as -1e9 rounds them away, so the row
becomes uniform. 16-bit and fused kernels reproduce neither. So the rewrite subtracts each row's
maximum from a mild mask, and zeroes the query of a row that an absorbing mask hides.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import input_usage, walk
from trtbuild.graph.ops import Ops
from trtbuild.precision.rewrite import masks

_HIDDEN = -(masks.LIMIT + masks.MILD_LIMIT) / 2


@dataclass(frozen=True)
class MaskAddition:
    """Describes a node that adds an input-dependent mask to attention scores."""

    node: gs.Node
    place: int
    """The index of the mask among the node's inputs."""
    is_absorbing: bool
    is_mild: bool


def find(graph: gs.Graph, found: Sequence[masks.Mask]) -> list[MaskAddition]:
    """Return the nodes that add the masks in `found` to attention scores.

    Call this before `masks.clamp` changes the mask values.
    """
    absorbing = {tensor.name for mask in found if mask.is_absorbing for tensor in mask.path}
    mild = {tensor.name for mask in found if mask.is_mild for tensor in mask.path}
    if not absorbing and not mild:
        return []
    varying, additions = input_usage.dependents(graph, graph.inputs), []
    for node in graph.nodes:
        names = [tensor.name for tensor in node.inputs]
        places = [i for i, name in enumerate(names) if name in absorbing or name in mild]
        if (node.op, places) in (("Add", [0]), ("Add", [1]), ("Sub", [1])):
            bias, other = node.inputs[places[0]], node.inputs[1 - places[0]]
            # A mask may include a learned bias. But masked scores plus a constant are not a mask.
            is_scores = masks.follows_a_matmul([bias]) and not masks.follows_a_matmul([other])
            if id(bias) in varying and bias.shape != [] and not is_scores:
                is_mild = bias.name in mild and _ends_in_softmax(node.outputs[0])
                additions.append(MaskAddition(node, places[0], bias.name in absorbing, is_mild))
    return additions


def rewrite(graph: gs.Graph, additions: Sequence[MaskAddition]) -> dict[str, str]:
    """Rewrite each mask addition so that fully masked rows behave in 16 bits as they do in fp32.

    Return {new node's name: name of the existing node whose precision it must share}.
    """
    leaders: dict[str, str] = {}
    shifted: dict[str, gs.Tensor] = {}
    visible: dict[str, gs.Tensor] = {}
    for each in additions:
        node, start = each.node, len(graph.nodes)
        bias, op = node.inputs[each.place], Ops(graph, f"{node.name}/masked_rows")
        if bias.name not in shifted:
            best = op.node("ReduceMax" if node.op == "Add" else "ReduceMin", bias, axes=[-1])
            shifted[bias.name] = op.Sub(bias, best)
            is_visible = op.Greater(best, _HIDDEN) if node.op == "Add" else op.Less(best, -_HIDDEN)
            visible[bias.name] = op.cast(is_visible, np.float32)
        if each.is_mild:
            node.inputs[each.place] = shifted[bias.name]
        leaders |= {new.name: node.name for new in graph.nodes[start:]}
        if each.is_absorbing:
            reader, index = _query(node, 1 - each.place) or (node, 1 - each.place)
            reader.inputs[index] = op.Mul(reader.inputs[index], visible[bias.name])
            leaders[graph.nodes[-1].name] = reader.name
    if additions:
        walk.tidy(graph)
    return leaders


def _users(tensor: gs.Tensor) -> list[gs.Node]:
    return [user for user in tensor.outputs if user.op != "Shape"]


def _ends_in_softmax(tensor: gs.Tensor) -> bool:
    """Return whether the tensor only feeds Softmax, so that shifting a row changes no result."""
    if not tensor.shape:
        return False

    def ignores_a_shift(user: gs.Node) -> bool:
        result = user.outputs[0]
        if user.op == "Softmax":
            return user.attrs.get("axis", -1) in (-1, len(tensor.shape) - 1)
        is_scaling = user.op in ("Mul", "Div") and walk.scalar(user.inputs[1]) is not None
        keeps_rows = bool(result.shape) and result.shape[-1] == tensor.shape[-1] is not None
        is_linear = is_scaling or user.op in ("Add", "Cast", "Identity", "Reshape")
        return is_linear and keeps_rows and _ends_in_softmax(result)

    return all(map(ignores_a_shift, _users(tensor)))


def _query(node: gs.Node, index: int) -> tuple[gs.Node, int] | None:
    """Trace attention scores back to the query, and return the node and input index that read it.

    The scores are input `index` of `node`. Return None if no query is found. Zeroing the query, and
    not the scores, lets TensorRT still fuse the attention.
    """
    node, index = _skip_scalings(node, index)
    matmul = walk.producer(scores := node.inputs[index], "MatMul")
    if matmul is None or len(_users(scores)) > 1:
        return None
    is_plain = all(
        isinstance(tensor, gs.Variable)
        and len(tensor.shape or ()) > 1
        and not walk.producer(tensor, "DequantizeLinear")
        for tensor in matmul.inputs
    )
    return _skip_scalings(matmul, 0) if is_plain else None


def _skip_scalings(node: gs.Node, index: int) -> tuple[gs.Node, int]:
    while (producer := walk.producer(node.inputs[index], "Mul", "Div")) and (
        len(_users(node.inputs[index])) == 1 and walk.scalar(producer.inputs[1]) is not None
    ):
        node, index = producer, 0
    return node, index
