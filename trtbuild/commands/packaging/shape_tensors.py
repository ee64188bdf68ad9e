"""Finds the inputs that TensorRT treats as shape tensors, which Triton's config must mark."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk

_SHAPE_OPERANDS = {
    "BlackmanWindow": (0,),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
}


def shape_inputs(graph: gs.Graph) -> set[str]:
    """Return the names of the inputs whose values decide the shape of some tensor."""
    nodes = list(walk.nodes(graph))
    producers = {tensor.name: node for node in nodes for tensor in node.outputs}
    operands = (walk.optional(n, i) for n in nodes for i in _shape_operands(n))
    pending, needed = [tensor for tensor in operands if tensor is not None], set()
    while pending:
        if (name := pending.pop().name) not in needed:
            needed.add(name)
            if name in producers and producers[name].op not in ("Shape", "Size"):
                pending += walk.operands(producers[name])
    return needed & {tensor.name for tensor in graph.inputs}


def _shape_operands(node: gs.Node) -> tuple[int, ...]:
    if node.op == "Loop":  # The trip count sets the length of any scan outputs.
        return (0,) if len(node.outputs) > len(node.inputs) - 2 else ()
    return _SHAPE_OPERANDS.get(node.op, ())
