"""Searches a graph from node to node, along the edges that the caller chooses."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_graphsurgeon as gs

from trtbuild.graph import walk


def reachable(
    starts: Iterable[gs.Node], neighbours: Callable[[gs.Node], Iterable[gs.Node]]
) -> dict[str, gs.Node]:
    """Return, by name, the start nodes and every node that `neighbours` leads to from them."""
    found, pending = {}, list(starts)
    while pending:
        if (node := pending.pop()).name not in found:
            found[node.name] = node
            pending += neighbours(node)
    return found


def users(tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
    """Return the nodes that read any of these tensors."""
    return [user for tensor in tensors for user in tensor.outputs]


def producers(tensors: Iterable[gs.Tensor], *ops: str) -> list[gs.Node]:
    """Return the nodes that compute these tensors. If `ops` are given, return only such nodes."""
    return [node for tensor in tensors if (node := walk.producer(tensor, *ops))]
