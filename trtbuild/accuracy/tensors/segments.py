"""Traces an output back to its segments: the tensors that are joined or gathered to form it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops

RESHAPES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_KEEP_EVERY_VALUE = (*RESHAPES, "Concat", "Transpose")
# These ops only rearrange values. Each maps to the inputs that the values come from.
_MOVES = {
    **dict.fromkeys((*RESHAPES, "Compress", "Expand", "Gather", "GatherElements"), slice(1)),
    **dict.fromkeys(("GatherND", "Slice", "Split", "Tile", "Transpose"), slice(1)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}
_KEEP_PROBABILITIES = frozenset(
    """AveragePool Clip GlobalAveragePool GlobalMaxPool MaxPool Pad ReduceMax ReduceMean ReduceMin
    Resize Sqrt TopK""".split()
)
_MAX_SEGMENTS = 255


@dataclass(frozen=True)
class Segment:
    """Describes a tensor whose values reach an output unchanged, such as one input of a Concat."""

    name: str = ""
    is_probability: bool = False
    is_distribution: bool = False
    """Whether it is a complete Softmax result, with none of its values dropped."""
    is_linear: bool = False
    """Whether it is a matmul's or convolution's result, at most with a bias or a mean applied."""


def segments_of(output: gs.Tensor) -> list[Segment]:
    tensors, moves = _trace_back(output)
    if len(tensors) > _MAX_SEGMENTS:
        return [Segment()]
    keeps_all = all(node.op in _KEEP_EVERY_VALUE for node in moves)
    return [
        Segment(
            name=_name(t),
            is_probability=_is_probability(t),
            is_distribution=keeps_all and bool(walk.producer(t, "Softmax")),
            is_linear=_is_linear(t),
        )
        for t in tensors
    ]


def segment_id_session(graph: gs.Graph, names: Sequence[str]) -> Session:
    """Return a session that tells which joined tensor (segment) each output element comes from.

    For an output `Concat(boxes, scores)`, it gives 0 for the boxes and 1 for the scores.
    """
    graph = skeleton.copy(graph)
    outputs = {tensor.name: tensor for tensor in graph.outputs}
    graph.outputs = [_segment_ids(graph, outputs[name]) for name in names]
    for name, ids in zip(names, graph.outputs, strict=True):
        outputs[name].name, ids.name = f"{name}/values", name
    walk.tidy(graph)
    return Session(emulated(graph))


def _segment_ids(graph: gs.Graph, output: gs.Tensor) -> gs.Tensor:
    """Add nodes that compute which joined tensor (segment) each element of `output` comes from.

    Each segment is replaced by a tensor filled with its index, and the same Concat, Gather and
    similar ops are applied to those.
    """
    op = Ops(graph, f"{output.name}/labels")
    tensors, moves = _trace_back(output)
    id_tensors = {
        id(tensor): op.Expand(np.float32(index), op.Shape(tensor))
        for index, tensor in enumerate(tensors)
    }
    for node in moves:
        id_tensors |= {id(t): gs.Variable(f"{op.stem}/{t.name}", np.float32) for t in node.outputs}
    for node in moves:
        inputs, results = list(node.inputs), [id_tensors[id(tensor)] for tensor in node.outputs]
        inputs[_MOVES[node.op]] = [id_tensors[id(tensor)] for tensor in inputs[_MOVES[node.op]]]
        kind, attributes = ("Identity", {}) if node.op == "Cast" else (node.op, dict(node.attrs))
        graph.nodes.append(gs.Node(kind, f"{op.stem}/{node.name}", attributes, inputs, results))
    return op.cast(id_tensors[id(output)], np.uint8)


def _trace_back(output: gs.Tensor) -> tuple[list[gs.Tensor], list[gs.Node]]:
    """Walk back from an output through ops that only move values, such as Concat and Reshape.

    Return the tensors where the walk stops, and the nodes that it passed.
    """
    tensors, moves, pending = {}, {}, [output]
    while pending:
        node = walk.producer(tensor := pending.pop(), *_MOVES)
        if node is None or node.attrs.get("reduction", "none") != "none":
            tensors[id(tensor)] = tensor
        elif id(node) not in moves:
            moves[id(node)] = node
            pending += reversed(node.inputs[_MOVES[node.op]])
    return list(tensors.values()), list(moves.values())


def _is_probability(tensor: gs.Tensor, depth: int = 6) -> bool:
    node = walk.producer(tensor)
    if node is None or not depth:
        return False

    def holds_probabilities(operand: gs.Tensor) -> bool:
        return all(_is_probability(each, depth - 1) for each in _trace_back(operand)[0])

    if node.op in _KEEP_PROBABILITIES:
        return tensor is node.outputs[0] and holds_probabilities(node.inputs[0])
    if node.op in ("Mul", "Max", "Min", "Mean"):  # One example is objectness times a class score.
        return all(map(holds_probabilities, node.inputs))
    if node.op == "If":
        index = [each is tensor for each in node.outputs].index(True)
        return all(holds_probabilities(body.outputs[index]) for body in walk.bodies(node))
    if node.op == "Sub":
        return walk.scalar(node.inputs[0]) == 1 and holds_probabilities(node.inputs[1])
    if node.op == "Exp":
        return walk.producer(node.inputs[0], "LogSoftmax") is not None
    return node.op in ("Sigmoid", "Softmax")


def _is_linear(tensor: gs.Tensor) -> bool:
    steps = (*RESHAPES, "Add", "GlobalAveragePool", "LogSoftmax", "ReduceMean")
    while node := walk.producer(tensor, *steps):
        variables = [each for each in node.inputs if isinstance(each, gs.Variable)]
        if not variables or (node.op == "Add" and len(variables) > 1):
            return False
        tensor = variables[0]
    return walk.producer(tensor, "Conv", "Gemm", "MatMul") is not None


def _name(tensor: gs.Tensor) -> str:
    node = walk.producer(tensor)
    return f"{node.op} `{node.name}`" if node else f"`{tensor.name}`"
