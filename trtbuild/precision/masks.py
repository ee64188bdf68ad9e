"""Finds the huge constants that mask attention scores, and brings them into fp16's range."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk

LIMIT = 3e4  # a causal and a padding mask still add up to less than fp16's 65504
_CARRIERS = frozenset(
    """Add Cast Concat Div Expand Flatten Gather Identity Max Min Mul Neg Pad Reshape Slice Squeeze
    Sub Tile Transpose Trilu Unsqueeze Where""".split()
)


@dataclass
class Masks:
    clamped: list[str] = field(default_factory=list)
    """The nodes whose constant was changed."""
    tensors: set[str] = field(default_factory=set)
    """What lies between a mask constant and its Softmax, and is large on purpose."""


def clamp(graph: gs.Graph) -> Masks:
    """A constant is a mask if everything that it reaches ends in a Softmax, which hides its size.

    Infinities stay: fp16 has them too.
    """
    masks, results = Masks(), {tensor.name for tensor in graph.outputs}
    for node in graph.nodes:
        if node.op not in (*_CARRIERS, "ConstantOfShape"):
            continue
        for place, tensor in (*enumerate(node.inputs), *node.attrs.items()):
            if not _is_huge(tensor) or (path := _path_to_softmax(node, results)) is None:
                continue
            values = tensor.values
            clamped = np.where(np.isfinite(values), np.clip(values, -LIMIT, LIMIT), values)
            holder = node.inputs if isinstance(place, int) else node.attrs
            holder[place] = gs.Constant(f"{node.name}/mask_{place}", np.asarray(clamped))
            masks.tensors |= {*path, holder[place].name}
            if not np.array_equal(clamped, values):
                masks.clamped.append(node.name)
    return masks


def _is_huge(tensor: object) -> bool:
    if not isinstance(tensor, gs.Constant) or not walk.is_dtype(tensor, np.float32):
        return False
    return max(tensor.values.max(initial=0), -tensor.values.min(initial=0)) >= 1e4


def _path_to_softmax(start: gs.Node, results: set[str]) -> set[str] | None:
    path, pending = set(), list(start.outputs)
    while pending:
        tensor = pending.pop()
        if tensor.name in results:
            return None
        if tensor.name not in path:
            path.add(tensor.name)
            for user in tensor.outputs:
                if user.op in _CARRIERS:
                    pending += user.outputs
                elif user.op not in ("Softmax", "Shape"):
                    return None
    return path
