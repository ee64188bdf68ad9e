"""Infers shapes after a non-standard op, at which ONNX's shape inference stopped."""

from __future__ import annotations

from contextlib import suppress

import onnx_graphsurgeon as gs
from onnx.shape_inference import InferenceError

from trtbuild.graph import walk
from trtbuild.graph.sizes import shapes


def infer_operands(node: gs.Node, opset: int) -> None:
    """Infer the missing dtypes and shapes of a node's inputs, from the nodes that lead to it."""
    pending, seen = [node], {id(node)}
    while pending:
        unknown = (t for t in pending[-1].inputs if t.shape is None or walk.dtype_of(t) is None)
        if producers := [n for n in map(walk.producer, unknown) if n and id(n) not in seen]:
            pending.append(producers[0])
            seen.add(id(producers[0]))
        else:
            with suppress(InferenceError):
                shapes.infer_node(pending.pop(), opset)
