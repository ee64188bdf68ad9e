"""Decides which nodes stay in fp32, and why."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.errors import RecipeError, suggest
from trtbuild.graph import walk
from trtbuild.graph.origins import Origins
from trtbuild.precision.casts import lowerable
from trtbuild.records.graph import Origin

LARGEST = float(np.finfo(np.float16).max)
HEADROOM = 4  # inputs in use will exceed the samples
SMALLEST = float(np.finfo(np.float16).smallest_normal)

# Their inner sums can overflow while their inputs and outputs fit.
_HIDDEN_SUMS = frozenset(
    """CumSum GlobalLpPool LRN LpNormalization LpPool MeanVarianceNormalization ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceProd""".split()
)


def matching(graph: gs.Graph, pattern: str, origins: Origins) -> list[gs.Node]:
    """The nodes that a key of `keep` names. A module's path covers its submodules."""
    modules = {node.name: origins.get(node.name, Origin()).module for node in walk.nodes(graph)}
    found = [
        node
        for node in walk.nodes(graph)
        if pattern == node.name
        or any(fnmatchcase(name, pattern) for name in (node.op, node.name, modules[node.name]))
        or fnmatchcase(f"{modules[node.name]}.", f"{pattern.removesuffix('.*')}.*")
    ]
    if not found:
        known = {*filter(None, modules.values()), *(node.op for node in walk.nodes(graph))}
        raise RecipeError(
            f"`{pattern}` matches no module path, node name or op type",
            fix=suggest(pattern, sorted(known)),
            key=("keep", pattern),
        )
    return found


def held_in_fp32(
    graph: gs.Graph, ranges: Mapping[str, float], masked: Collection[str]
) -> dict[str, str]:
    """The reason, by node name."""
    from_shapes, to_integers = _computed_from_shapes(graph), _feeding_integers(graph)
    held = {}
    for node in graph.nodes:
        tensors = lowerable(node, graph.opset)
        if not tensors:
            continue
        if node.name in from_shapes and not any(t.name in masked for t in node.outputs):
            held[node.name] = "it computes with sizes, which fp16 rounds past 2048"
        elif node.name in to_integers:
            held[node.name] = "its result becomes an integer"
        elif node.op in _HIDDEN_SUMS:
            held[node.name] = "its inner sums may overflow"
        elif reason := next(filter(None, (_misfit(t, ranges, masked) for t in tensors)), None):
            held[node.name] = reason
    return held


def _misfit(tensor: gs.Tensor, ranges: Mapping[str, float], masked: Collection[str]) -> str | None:
    largest = ranges.get(tensor.name)
    if largest is None:
        return f"the range of `{tensor.name}` is unknown"
    exact = isinstance(tensor, gs.Constant)
    if largest * (1 if exact or tensor.name in masked else HEADROOM) > LARGEST:
        return f"`{tensor.name}` reaches {largest:.3g}"
    if 0 < largest < SMALLEST * (1 if exact else HEADROOM) and not _is_harmless_bias(tensor):
        return f"`{tensor.name}` stays below {largest:.3g}"
    return None


def _is_harmless_bias(tensor: gs.Tensor) -> bool:
    """A vector of near-zeros that is only added. A lone number is an epsilon, and matters."""
    return (
        isinstance(tensor, gs.Constant)
        and tensor.values.size > 1
        and all(user.op == "Add" or tensor is walk.optional(user, 2) for user in tensor.outputs)
    )


def _computed_from_shapes(graph: gs.Graph) -> set[str]:
    """Nodes whose floats derive from sizes and constants alone, such as a grid of coordinates."""
    derived, names = set(), set()
    for node in graph.nodes:
        variables = [t for t in node.inputs if t.name and isinstance(t, gs.Variable)]
        only_fills = node.op in ("ConstantOfShape", "Expand", "Where") and not any(
            walk.is_dtype(tensor, np.float32) for tensor in variables
        )
        looks_up = node.op in ("Gather", "Slice") and isinstance(node.inputs[0], gs.Constant)
        if node.op in ("Shape", "Size") or (
            variables
            and all(t.name in derived for t in variables)
            and not only_fills
            and not looks_up
        ):
            derived |= {tensor.name for tensor in node.outputs}
            names.add(node.name)
    return names


def _feeding_integers(graph: gs.Graph) -> set[str]:
    """The elementwise arithmetic just ahead of a cast to an integer."""
    names: set[str] = set()
    pending = [
        node
        for node in graph.nodes
        if node.op == "Cast" and walk.is_dtype(node.outputs[0], np.int32, np.int64)
    ]
    steps = ("Add", "Cast", "Ceil", "Clip", "Div", "Floor", "Log", "Mul", "Round", "Sub")
    while pending:
        node = pending.pop()
        if node.name not in names:
            names.add(node.name)
            floats = (tensor for tensor in node.inputs if walk.is_dtype(tensor, np.float32))
            pending += filter(None, (walk.producer(tensor, *steps) for tensor in floats))
    return names
