"""Narrows int64 tensors to int32, where the op schemas allow it and the values provably fit.

Tensors that the schemas require to share a dtype form a family, which is narrowed as a whole or not
at all. No casts are added, since they would cost more than the narrowing saves.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.errors import ModelError
from trtbuild.graph import schemas, walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.origins import describe
from trtbuild.passes.framework import Context

Bounds = tuple[int, int]
_Lookup = Callable[[gs.Tensor, dict[int, Bounds]], Bounds | None]

_INT32 = np.iinfo(np.int32)
_MOVES = frozenset(
    """Concat Expand Flatten Gather GatherElements GatherND Identity Max Min ReduceMax ReduceMin
    Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where""".split()
)
_ARITHMETIC = {"Add": int.__add__, "Sub": int.__sub__, "Mul": int.__mul__}


@dataclass(frozen=True)
class _Use:
    """One use of a tensor: a node, and the index of the tensor in its inputs or outputs."""

    node: gs.Node
    index: int
    is_output: bool
    slot: schemas.Slot | None

    @property
    def tensor(self) -> gs.Tensor:
        return (self.node.outputs if self.is_output else self.node.inputs)[self.index]


def narrow(graph: gs.Graph, context: Context) -> None:
    if not context.target.has("int64"):
        _require_32_bits(graph, context)
    bounds = _bounds(graph, {}, _bounds_of)
    interface = {id(t) for scope in walk.graphs(graph) for t in (*scope.inputs, *scope.outputs)}
    for family in _families(graph):
        obstacles = (_obstacle(use, bounds, interface) for use in family)
        reason = next(filter(None, obstacles), None)
        for use in family:
            if reason:
                context.declined[use.tensor.name] = reason
            else:
                _narrow(use, graph, context)
    walk.tidy(graph)


def _families(graph: gs.Graph) -> Iterator[list[_Use]]:
    """Yield groups of int64 node inputs and outputs that must all have the same dtype.

    A constant that two groups read does not merge them, because each group can get its own copy.
    """
    linked: dict[object, list[_Use]] = defaultdict(list)

    def links(use: _Use) -> list[object]:
        in_node = (id(use.node), use.slot and use.slot.variable)
        return [in_node] if isinstance(use.tensor, gs.Constant) else [in_node, id(use.tensor)]

    for node in walk.nodes(graph):
        slots = None if walk.bodies(node) else schemas.slots(node, graph.opset)
        for side, tensors in enumerate((node.inputs, node.outputs)):
            for index, tensor in enumerate(tensors):
                if walk.is_dtype(tensor, np.int64):
                    use = _Use(node, index, bool(side), slots[side][index] if slots else None)
                    for link in links(use):
                        linked[link].append(use)
    while linked:
        family, pending = {}, linked.pop(next(iter(linked)))
        while pending:
            use = pending.pop()
            family[id(use)] = use
            pending += (other for link in links(use) for other in linked.pop(link, ()))
        yield list(family.values())


def _obstacle(use: _Use, bounds: dict[int, Bounds], interface: set[int]) -> str | None:
    if id(use.tensor) in interface:
        return "a graph input or output keeps its dtype, unless `bindings` changes it"
    if use.slot is None or "int32" not in use.slot.dtypes or (use.node.op, use.index) == ("Pad", 3):
        return f"ONNX requires int64 in {use.node.op}"
    if use.node.op == "Slice" and use.index > 0 and isinstance(use.tensor, gs.Constant):
        return None  # Clamping a huge Slice bound is safe: it still means "to the end".
    if use.is_output and use.node.op not in (*_MOVES, *_ARITHMETIC, "Cast"):
        return f"the results of {use.node.op} are not known to fit"
    span = _bounds_of(use.tensor, bounds)
    return (
        None
        if span and _INT32.min <= span[0] <= span[1] <= _INT32.max
        else "the values may not fit"
    )


def _narrow(use: _Use, graph: gs.Graph, context: Context) -> None:
    tensor = use.tensor
    if isinstance(tensor, gs.Constant):
        values = np.clip(tensor.values, _INT32.min, _INT32.max)
        use.node.inputs[use.index] = Ops(graph, tensor.name).constant(values, np.int32)
        context.changes["narrowed a constant"] += 1
    elif use.is_output:
        tensor.dtype = np.dtype(np.int32)
        context.changes["narrowed a tensor"] += 1
        if use.node.op == "Cast":
            use.node.attrs["to"] = walk.onnx_dtype(np.int32)


def _require_32_bits(graph: gs.Graph, context: Context) -> None:
    """Raise if int64 arithmetic may exceed int32, since TensorRT 8.6 clamps every int64 to int32.

    Value ranges are derived from the constants and from each input's `range` in the recipe. Other
    overflows are caught later, when the final graph runs on sample inputs.
    """
    ranges = {spec.name: spec.range for spec in context.inputs if spec.range}
    stated = {
        id(tensor): (int(ranges[tensor.name][0]), int(ranges[tensor.name][1]) - 1)
        for tensor in graph.inputs
        if tensor.name in ranges and not walk.is_float(tensor)
    }
    bounds = _bounds(graph, stated, _stated_bounds_of)
    for node in (node for node in walk.nodes(graph) if node.op in (*_ARITHMETIC, "Div", "Mod")):
        wide = (t for t in (*node.inputs, *node.outputs) if walk.is_dtype(t, np.int64))
        ends = (end for tensor in wide for end in _stated_bounds_of(tensor, bounds) or ())
        value = next((end for end in ends if not _INT32.min <= end <= _INT32.max), None)
        if value is not None:
            raise ModelError(
                f"{describe(node, context.origins)} computes with {value}, "
                f"but {context.target} has no 64-bit integers",
                fix="keep that arithmetic within int32, narrow the inputs' `range`, or choose a "
                "newer target",
                key=("target",),
            )


def _bounds(graph: gs.Graph, given: dict[int, Bounds], bounds_of: _Lookup) -> dict[int, Bounds]:
    bounds = dict(given)
    for node in walk.nodes(graph):
        results = [tensor for tensor in node.outputs if walk.is_dtype(tensor, np.int64)]
        if results and (span := _result_bounds(node, graph.opset, bounds, bounds_of)):
            bounds |= {id(tensor): span for tensor in results}
    return bounds


def _result_bounds(
    node: gs.Node, opset: int, bounds: dict[int, Bounds], bounds_of: _Lookup
) -> Bounds | None:
    if node.op == "Cast":
        return bounds_of(node.inputs[0], bounds)
    slots = schemas.slots(node, opset)
    if slots is None or node.op not in (*_MOVES, *_ARITHMETIC):
        return None
    data = [t for t, slot in zip(node.inputs, slots[0], strict=True) if slot == slots[1][0]]
    spans = [span for tensor in data if (span := bounds_of(tensor, bounds))]
    if len(spans) < len(data):
        return None
    if node.op in _ARITHMETIC:
        ends = list(itertools.starmap(_ARITHMETIC[node.op], itertools.product(*spans)))
    elif node.op in ("Max", "Min"):
        ends = list(map(max if node.op == "Max" else min, zip(*spans, strict=True)))
    else:
        ends = [end for span in spans for end in span]
    return min(ends), max(ends)


def _bounds_of(tensor: gs.Tensor, bounds: dict[int, Bounds]) -> Bounds | None:
    dtype = walk.dtype_of(tensor)
    if dtype is None or dtype.kind not in "biu":
        return None
    if isinstance(tensor, gs.Constant):
        return int(tensor.values.min(initial=0)), int(tensor.values.max(initial=0))
    if dtype.kind == "b":
        return 0, 1
    return bounds.get(id(tensor), (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)))


def _stated_bounds_of(tensor: gs.Tensor, bounds: dict[int, Bounds]) -> Bounds | None:
    """Return a tensor's (min, max) if constants and the recipe's input ranges determine it.

    Otherwise return None. Unlike `_bounds_of`, never fall back to the limits of the dtype.
    """
    return _bounds_of(tensor, bounds) if isinstance(tensor, gs.Constant) else bounds.get(id(tensor))
