"""Finds arithmetic that is inaccurate in 16 bits even though all of its tensors are in range."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.traversal import producers, reachable, users

_MOVING = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")
_SUMMING = ("Add", "CumSum", "Mul", "Sub", "Sum")
_ELEMENTWISE = frozenset(
    """Abs Clip Concat Div Gather Log Max Min Neg Pow Reciprocal ReduceMean ReduceSum Relu Slice
    Split Sqrt Where""".split()
).union(_MOVING, _SUMMING)
_LARGEST_PHASE_ERROR = 2**-6  # This is in radians.


def guarded(graph: gs.Graph, dtype: str) -> set[str]:
    """Return the nodes that depend on an epsilon which `dtype` cannot represent.

    In `x / sqrt(variance + 1e-12)` these are the Sqrt and the Div.
    """
    limits, names = ml_dtypes.finfo(dtype), set()
    pending = [(node.outputs[0], least) for node in graph.nodes if (least := _epsilon(node))]
    while pending:
        tensor, value = pending.pop()
        if not float(limits.smallest_normal) <= value <= float(limits.max):
            for user in tensor.outputs:
                if user.op in ("Div", "Log", "Mul") or _result(user, value):
                    names.add(user.name)
                if result := _result(user, value):
                    pending.append((user.outputs[0], result))
    return names


def angles(graph: gs.Graph, dtype: str, ranges: Mapping[str, float]) -> set[str]:
    """Return the Sin and Cos nodes whose angles are too large for `dtype`, and their producers."""
    most = _LARGEST_PHASE_ERROR / float(ml_dtypes.finfo(dtype).eps)

    def large_inputs(node: gs.Node) -> list[gs.Tensor]:
        return [tensor for tensor in node.inputs if ranges.get(tensor.name, 0) > most]

    sines = [node for node in graph.nodes if node.op in ("Sin", "Cos") and large_inputs(node)]
    steps = (*_MOVING, "Concat", "Div", "Einsum", "Gather", "Mul", "Slice")
    return set(reachable(sines, lambda node: producers(large_inputs(node), *steps)))


def accumulators(graph: gs.Graph, state: Mapping[str, str]) -> set[str]:
    """Return the nodes that accumulate into a state across calls, and the arithmetic on the sums.

    Rounding errors would build up in such a state, and its values may grow without bound. `state`
    maps each state input's name to the output that feeds it.
    """
    inputs, outputs = ({t.name: t for t in side} for side in (graph.inputs, graph.outputs))
    names: set[str] = set()
    for name, fed_by in state.items():
        after = reachable(
            _elementwise_users([inputs[name]]), lambda n: _elementwise_users(n.outputs)
        )
        last = producers([outputs[fed_by]], *_ELEMENTWISE)
        before = reachable(last, lambda node: producers(node.inputs, *_ELEMENTWISE))
        if any(after[each].op in _SUMMING for each in after.keys() & before.keys()):
            names |= after.keys()
    return names


def _elementwise_users(tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
    return [node for node in users(tensors) if node.op in _ELEMENTWISE]


def _epsilon(node: gs.Node) -> float | None:
    """Return the epsilon with which an Add, Max or Clip keeps its result above zero, or None."""
    operands = {"Add": node.inputs, "Max": node.inputs, "Clip": node.inputs[1:2]}.get(node.op, ())
    floats = (walk.scalar(tensor) for tensor in operands if walk.is_dtype(tensor, np.float32))
    return next((value for value in floats if value is not None and 0 < value < 1), None)


def _result(node: gs.Node, value: float) -> float | None:
    """Evaluate a simple node, such as Sqrt or Reciprocal, on `value`. Return None for other ops."""
    first, last = (walk.scalar(node.inputs[index]) for index in (0, -1))
    if node.op == "Pow" and last is not None and abs(last) <= 2:
        return float(value**last)
    if node.op == "Div" and first:
        return float(abs(first) / value)
    results = {"Sqrt": value**0.5, "Reciprocal": 1 / value} | dict.fromkeys(_MOVING, value)
    return results.get(node.op)
