"""Finds the huge constants that mask attention scores, and clamps them to fp16's range."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data.arrays import largest_magnitude
from trtbuild.graph import walk
from trtbuild.graph.ops import Ops

LIMIT = 3e4  # Two masks clamped to this, causal and padding, still sum to under fp16's 65504.
MILD_LIMIT = 2e4  # Mask values up to 2**26 get this lower clamp, so the two kinds stay ordered.
_ABSORBING = 2.0**26  # Adding a larger mask value in fp32 rounds the scores away entirely.
_CARRIERS = frozenset(
    """Add Cast Concat Div Expand Flatten Gather Identity Max Min Mul Neg Pad Reshape Slice Squeeze
    Sub Tile Transpose Trilu Unsqueeze Where""".split()
)


@dataclass(frozen=True)
class Mask:
    """Describes one constant mask value, such as -1e9, and where it is used."""

    node: gs.Node
    place: int | str
    """The index of the input, or the name of the attribute, that holds the constant."""
    path: list[gs.Tensor]
    """The tensors between the constant and its Softmax, whose values are large on purpose."""

    @property
    def holder(self) -> Any:
        return self.node.inputs if isinstance(self.place, int) else self.node.attrs

    @property
    def users(self) -> list[str]:
        """Return the names of the nodes that compute with the mask value."""
        return [self.node.name, *(user.name for tensor in self.path for user in tensor.outputs)]

    @property
    def is_too_large(self) -> bool:
        """Return whether the mask value is finite but so large that fp16 needs it clamped."""
        return self._size > MILD_LIMIT

    @property
    def is_absorbing(self) -> bool:
        """Return whether the value is so large that adding it in fp32 erases the scores."""
        return self._size > _ABSORBING

    @property
    def is_mild(self) -> bool:
        """Return whether the mask value is moderate, like -1e4, so fp32 keeps the scores."""
        return 0 < self._size <= _ABSORBING

    @property
    def _size(self) -> float:
        values = self.holder[self.place].values
        return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def bound_inputs(graph: gs.Graph, names: Collection[str]) -> None:
    """Add Max nodes after the named attention mask inputs, so that `clamp` can limit them later.

    Until then the nodes change nothing. They are needed because a caller may pass any mask value at
    run time, and fp16 would turn -1e9 into -inf.
    """
    results, lowest = {tensor.name for tensor in graph.outputs}, np.finfo(np.float32).min
    for bias in graph.inputs:
        if bias.name in names and walk.is_dtype(bias, np.float32) and _path([bias], results):
            users, op = list(bias.outputs), Ops(graph, f"{bias.name}/bounded")
            is_deep = op.Less(bias, -_ABSORBING)
            finite = op.Where(is_deep, op.Max(bias, lowest), op.Max(bias, -_ABSORBING))
            bounded = op.Where(op.Less(bias, lowest), bias, finite)
            for user in users:
                user.inputs = [bounded if tensor is bias else tensor for tensor in user.inputs]
            walk.tidy(graph)


def find(graph: gs.Graph) -> list[Mask]:
    """Return the huge constants whose values only reach Softmax nodes, and so act as masks."""
    results = {tensor.name for tensor in graph.outputs}
    return [
        Mask(node, place, path)
        for node in graph.nodes
        if node.op in (*_CARRIERS, "ConstantOfShape")
        for place, tensor in (*enumerate(node.inputs), *node.attrs.items())
        if _is_huge(tensor)
        and (path := _path(node.outputs, results))
        and not _scales_scores(node, path)
    ]


def clamp(masks: Iterable[Mask]) -> set[str]:
    """Clamp the mask values in place, and return the names of the tensors that carry them."""
    carriers = set()
    for mask in masks:
        values = mask.holder[mask.place].values
        limit = LIMIT if mask.is_absorbing else MILD_LIMIT
        clamped = np.where(np.isfinite(values), np.clip(values, -limit, limit), values)
        constant = gs.Constant(f"{mask.node.name}/mask_{mask.place}", np.asarray(clamped))
        mask.holder[mask.place] = constant
        carriers |= {tensor.name for tensor in (constant, *mask.path)}
    return carriers


def _is_huge(tensor: object) -> bool:
    if not isinstance(tensor, gs.Constant) or not walk.is_dtype(tensor, np.float32):
        return False
    return largest_magnitude(tensor.values) >= 1e4


def _scales_scores(node: gs.Node, path: list[gs.Tensor]) -> bool:
    """Return whether a constant is a temperature, as in `scores * 1e5`, and not a mask value."""
    if node.op != "Mul":
        return node.op == "Div"
    is_added = any(user.op in ("Add", "Sub") for tensor in path for user in tensor.outputs)
    return follows_a_matmul(node.inputs) or not is_added


def follows_a_matmul(tensors: Iterable[gs.Tensor]) -> bool:
    """Return whether any of these floats comes from a matmul or convolution, as scores do."""
    pending, seen = list(tensors), set()
    while pending:
        producer = walk.producer(tensor := pending.pop())
        if producer and walk.is_dtype(tensor, np.float32) and tensor.name not in seen:
            seen.add(tensor.name)
            if producer.op in ("Conv", "Einsum", "Gemm", "MatMul"):
                return True
            pending += producer.inputs
    return False


def _path(starts: Iterable[gs.Tensor], results: set[str]) -> list[gs.Tensor] | None:
    """Return the tensors from `starts` to their Softmax, or None if anything else reads them."""
    path, pending = {}, list(starts)
    while pending:
        tensor = pending.pop()
        if tensor.name in results:
            return None
        if tensor.name not in path:
            path[tensor.name] = tensor
            for user in tensor.outputs:
                if user.op in _CARRIERS:
                    pending += user.outputs
                elif user.op not in ("Softmax", "Shape"):
                    return None
    return list(path.values())
