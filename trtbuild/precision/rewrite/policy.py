"""Decides which nodes stay in fp32, and why."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.data.arrays import largest_magnitude
from trtbuild.errors import RecipeError, suggest
from trtbuild.graph import cost, walk
from trtbuild.graph.origins import Origins
from trtbuild.graph.traversal import producers, reachable, users
from trtbuild.precision.rewrite import sensitive_ops
from trtbuild.precision.rewrite.casts import lowerable
from trtbuild.records.graph import Origin

LARGEST = float(np.finfo(np.float16).max)
HEADROOM = 4  # Real inputs may exceed the samples' range by this factor.
SMALLEST = float(np.finfo(np.float16).smallest_normal)

_QDQ = ("QuantizeLinear", "DequantizeLinear")
# These ops' inner sums can overflow even when their inputs and outputs fit.
_HIDDEN_SUMS = frozenset(
    """CumSum GlobalLpPool LRN LpNormalization LpPool MeanVarianceNormalization ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceProd""".split()
)


def matching(graph: gs.Graph, pattern: str, origins: Origins) -> list[gs.Node]:
    """Return the nodes that a `keep` pattern matches. A module path also matches its submodules."""
    modules = {node.name: origins.get(node.name, Origin()).module for node in walk.nodes(graph)}
    found = [
        node
        for node in walk.nodes(graph)
        if pattern == node.name
        or any(fnmatchcase(name, pattern) for name in (node.op, node.name, modules[node.name]))
        or fnmatchcase(f"{modules[node.name]}.", f"{pattern.removesuffix('.*')}.*")
    ]
    if not found:
        known = {name for n in walk.nodes(graph) for name in (n.op, modules[n.name] or n.name)}
        raise RecipeError(
            f"`{pattern}` matches no module path, node name or op type",
            fix=suggest(pattern, sorted(known)),
            key=("keep", pattern),
        )
    return found


def held_in_fp32(
    graph: gs.Graph, dtype: str, ranges: Mapping[str, float], masked: Collection[str]
) -> dict[str, str]:
    """Return the nodes that would be inaccurate in `dtype`, as {node name: reason}."""
    from_shapes, to_integers = _computed_from_shapes(graph), _feeding_integers(graph)
    guarded = sensitive_ops.guarded(graph, dtype)
    angles = sensitive_ops.angles(graph, dtype, ranges)
    held = {}
    for node in graph.nodes:
        tensors = lowerable(node, graph.opset, dtype)
        if walk.bodies(node):
            held[node.name] = "its subgraph is not lowered"
        elif not tensors:
            continue
        elif node.name in from_shapes and not any(t.name in masked for t in node.outputs):
            held[node.name] = "it computes with sizes, which 16 bits would round"
        elif node.name in to_integers:
            held[node.name] = "its result becomes an integer"
        elif node.name in guarded:
            held[node.name] = "it relies on an epsilon that 16 bits would lose"
        elif node.name in angles:
            held[node.name] = "it computes with large angles, whose phase 16 bits would shift"
        elif node.op in _HIDDEN_SUMS:
            held[node.name] = "its inner sums may overflow"
        elif node.op in _QDQ and _loses_scales(node, dtype):
            held[node.name] = "its scales are too fine for 16 bits"
        elif dtype == "float16":  # bf16 has the range of fp32.
            tensors = [t for t in tensors if node.op not in _QDQ or t is not node.inputs[1]]
            if reason := next(
                filter(None, (_range_problem(t, ranges, masked) for t in tensors)), None
            ):
                held[node.name] = reason
    return held


def held_for_guesses(graph: gs.Graph, dtype: str, guessed: Mapping[str, float]) -> dict[str, str]:
    """Return the nodes to keep in fp32 in case an input with no `range` is large: {name: reason}.

    `guessed` holds each tensor's largest magnitude on large made-up inputs. Those are already
    extreme, so no headroom is added.
    """
    if not guessed:
        return {}
    angles, held = sensitive_ops.angles(graph, dtype, guessed), {}
    for node in graph.nodes:
        tensors = lowerable(node, graph.opset, dtype)
        largest, name = max(((guessed.get(t.name, 0), t.name) for t in tensors), default=(0, ""))
        if dtype == "float16" and largest > LARGEST:
            held[node.name] = f"`{name}` reaches {largest:.3g} if an input with no `range` is large"
        elif node.name in angles:
            held[node.name] = "its angles are large if an input with no `range` is large"
    return held


def held_with(graph: gs.Graph, held: Collection[str], dtype: str) -> dict[str, str]:
    """Return the other nodes that must stay in fp32 because the `held` ones do: {name: reason}."""

    def is_stuck(node: gs.Node) -> bool:
        group = (node, *users(node.outputs))
        return node.op in _QDQ and not all(lowerable(each, graph.opset, dtype) for each in group)

    def fusion_partners(node: gs.Node) -> list[gs.Node]:
        return producers(node.inputs, *_QDQ) + (users(node.outputs) if node.op in _QDQ else [])

    # A Cast between Q, DQ and their layer would undo the fusion.
    names = set(held)
    starts = [node for node in graph.nodes if node.name in names or is_stuck(node)]
    names |= reachable(starts, fusion_partners).keys()
    found = dict.fromkeys(names - set(held), "it fuses with a Q/DQ that stays in fp32")
    for node in graph.nodes:
        sources, readers = producers(_fp32_inputs(node)), users(node.outputs)
        is_between = sources and readers and all(n.name in names for n in (*sources, *readers))
        if is_between and node.name not in names and node.op not in cost.MATMULS_AND_CONVS:
            names.add(node.name)
            found[node.name] = "it lies between nodes in fp32, where casts would only cost time"
    return found


def _fp32_inputs(node: gs.Node) -> list[gs.Tensor]:
    return [tensor for tensor in node.inputs if walk.is_dtype(tensor, np.float32)]


def _loses_scales(node: gs.Node, dtype: str) -> bool:
    if (scales := walk.constant(node.inputs[1])) is None:
        return True
    with np.errstate(over="ignore"):
        return not np.allclose(scales.astype(dtype).astype(float), scales, rtol=1e-3, atol=0)


def _range_problem(
    tensor: gs.Tensor, ranges: Mapping[str, float], masked: Collection[str]
) -> str | None:
    """Return why a tensor may overflow or underflow in fp16, or None if it fits."""
    exact = isinstance(tensor, gs.Constant)
    largest = _largest_finite(tensor.values) if exact else ranges.get(tensor.name)
    if largest is None:
        return f"the range of `{tensor.name}` is unknown"
    if largest * (1 if exact or tensor.name in masked else HEADROOM) > LARGEST:
        return f"`{tensor.name}` reaches {largest:.3g}"
    if 0 < largest < SMALLEST * (1 if exact else HEADROOM) and not _is_harmless_bias(tensor):
        return f"`{tensor.name}` stays below {largest:.3g}"
    return None


def _largest_finite(values: Array) -> float:
    largest = largest_magnitude(values)
    return largest if math.isfinite(largest) else _largest_finite(values[np.isfinite(values)])


def _is_harmless_bias(tensor: gs.Tensor) -> bool:
    """Return whether a tensor is a constant bias vector, whose underflow in fp16 does no harm.

    Scalars are excluded, since a tiny scalar may be an epsilon.
    """
    return (
        isinstance(tensor, gs.Constant)
        and tensor.values.size > 1
        and all(user.op == "Add" or tensor is walk.optional(user, 2) for user in tensor.outputs)
    )


def _computed_from_shapes(graph: gs.Graph) -> set[str]:
    """Return the nodes that compute only from shapes and constants, such as a coordinate grid."""
    derived, names = set(), set()
    for node in graph.nodes:
        variables = [t for t in node.inputs if t.name and isinstance(t, gs.Variable)]
        is_constant_valued = node.op in ("ConstantOfShape", "Expand", "Where") and not any(
            walk.is_dtype(tensor, np.float32) for tensor in variables
        )
        looks_up = node.op in ("Gather", "Slice") and isinstance(node.inputs[0], gs.Constant)
        is_derived = variables and all(tensor.name in derived for tensor in variables)
        if node.op in ("Shape", "Size") or (is_derived and not is_constant_valued and not looks_up):
            derived |= {tensor.name for tensor in node.outputs}
            names.add(node.name)
    return names


def _feeding_integers(graph: gs.Graph) -> set[str]:
    """Return the casts to integers, and the elementwise arithmetic that leads up to them."""
    casts = (node for node in graph.nodes if node.op == "Cast")
    starts = [node for node in casts if walk.is_dtype(node.outputs[0], np.int32, np.int64)]
    steps = ("Add", "Cast", "Ceil", "Clip", "Div", "Floor", "Log", "Mul", "Round", "Sub")
    return set(reachable(starts, lambda node: producers(_fp32_inputs(node), *steps)))
