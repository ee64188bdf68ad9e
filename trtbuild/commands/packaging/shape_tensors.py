"""Finds the inputs that TensorRT treats as shape tensors, since Triton must be told the same."""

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
    makers = {tensor.name: node for node in nodes for tensor in node.outputs}
    operands = (walk.optional(n, i) for n in nodes for i in _shape_operands(n))
    waiting, needed = [tensor for tensor in operands if tensor is not None], set()
    while waiting:
        if (name := waiting.pop().name) not in needed:
            needed.add(name)
            if name in makers and makers[name].op not in ("Shape", "Size"):
                waiting += walk.operands(makers[name])
    return needed & {tensor.name for tensor in graph.inputs}


def _shape_operands(node: gs.Node) -> tuple[int, ...]:
    if node.op == "Loop":  # the trip count is the length of the scan outputs, if there are any
        return (0,) if len(node.outputs) > len(node.inputs) - 2 else ()
    return _SHAPE_OPERANDS.get(node.op, ())
