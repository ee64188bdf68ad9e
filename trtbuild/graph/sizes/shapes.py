"""Infers dtypes and shapes: symbolically with `infer`, or at concrete sizes with `Trace`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper
from onnx.shape_inference import InferenceError

from trtbuild.data import Array, Arrays
from trtbuild.errors import ModelError, first_line
from trtbuild.graph import random_ops, walk
from trtbuild.graph.io.skeleton import LARGEST_INLINE, Skeleton, node_proto, value_info
from trtbuild.records.graph import TensorSpec

Shape = tuple[int, ...]


class ShapeMismatch(Exception):
    """The shapes of a node's inputs are invalid for that node."""

    def __init__(self, node: gs.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def infer(graph: gs.Graph) -> None:
    """Fill in each tensor's dtype and symbolic shape, using ONNX's shape inference."""
    model = onnx.shape_inference.infer_shapes(Skeleton.of(graph).model, data_prop=True)
    types = dict(_types_in(model.graph))
    for tensor in walk.tensors(graph):
        if isinstance(tensor, gs.Variable) and tensor.name in types:
            _assign(tensor, types[tensor.name])


def infer_anew(graph: gs.Graph, trusted: Sequence[gs.Tensor] = ()) -> None:
    """Discard the shapes of all computed tensors except `trusted`, and infer them again."""
    for tensor in walk.tensors(graph):
        if tensor.inputs and not any(tensor is each for each in trusted):
            tensor.shape = None
    infer(graph)


def infer_node(node: gs.Node, opset: int) -> None:
    """Infer the dtypes and shapes of the outputs of one node."""
    types = {t.name: value_info(t).type for t in node.inputs if t.name}
    values = {t.name: t.values for t in node.inputs if _is_small_constant(t)}
    if all(kind.HasField("tensor_type") for kind in types.values()):
        found = _output_types(node, opset, types, values)
        for tensor in node.outputs:
            if tensor.name in found:
                _assign(tensor, found[tensor.name])


def name_dimensions(graph: gs.Graph, inputs: Sequence[TensorSpec]) -> None:
    """Rename the dimensions of the graph's inputs to the recipe's names, and infer shapes again.

    Raises ModelError if the export turned a dynamic dimension into a constant.
    """
    renamed: dict[str, set[int | str | None]] = {}
    for tensor, spec in zip(graph.inputs, inputs, strict=True):
        for found, wanted in zip(tensor.shape or spec.shape, spec.shape, strict=True):
            if isinstance(wanted, str) and isinstance(found, int) and found >= 0:
                raise ModelError(
                    f"the export froze `{wanted}` of input `{spec.name}` at {found}, but the "
                    "recipe makes that dimension dynamic"
                )
            if isinstance(found, str) and found not in ("", "?"):
                renamed.setdefault(found, set()).add(wanted)
        tensor.shape = list(spec.shape)
    # An old dimension name is carried over to inner tensors only if it maps to one new name.
    known = {old: new for old, (new, *others) in renamed.items() if not others}
    inner = [t for t in walk.tensors(graph) if t.inputs and isinstance(t, gs.Variable)]
    for tensor in (each for each in inner if each.shape is not None):
        tensor.shape = [s if isinstance(s, int) and s >= 0 else known.get(s) for s in tensor.shape]
    infer(graph)


def spec_of(tensor: gs.Tensor) -> TensorSpec:
    """Return the TensorSpec of a tensor. Names invented by shape inference become None."""
    shape = [
        None
        if (isinstance(size, str) and size.startswith("unk__")) or size in (-1, "", "?")
        else size
        for size in tensor.shape or ()
    ]
    return TensorSpec(name=tensor.name, dtype=str(walk.dtype_of(tensor)), shape=tuple(shape))


@dataclass
class Trace:
    """The exact shape of every tensor in a graph, for one set of input shapes.

    The model is not run. Only small tensors, such as shape vectors, are evaluated.
    """

    opset: int
    types: dict[str, onnx.TypeProto] = field(default_factory=dict)
    values: Arrays = field(default_factory=dict)
    failing: set[int] = field(default_factory=set)
    """The ids of the If branches that fail at these input shapes."""

    @classmethod
    def of(cls, graph: gs.Graph, inputs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> Trace:
        """Compute every tensor's shape at these dimension sizes, or raise ShapeMismatch."""
        trace, specs = cls(graph.opset), {spec.name: spec for spec in inputs}
        for tensor in graph.inputs:
            spec, dtype = specs[tensor.name], walk.dtype_of(tensor)
            shape = spec.shape_at(sizes)
            trace.types[spec.name] = helper.make_tensor_type_proto(walk.onnx_dtype(dtype), shape)
            if spec.values is not None:
                trace.values[spec.name] = np.array(spec.values_at(sizes), dtype).reshape(shape)
        trace._walk(graph)
        return trace

    def shape(self, tensor: gs.Tensor) -> Shape | None:
        """Return a tensor's shape, or None if it depends on data or on a non-standard op."""
        if isinstance(tensor, gs.Constant):
            return tuple(tensor.shape)
        kind = self._type(tensor).tensor_type
        if not kind.HasField("shape") or not all(d.HasField("dim_value") for d in kind.shape.dim):
            return None
        return tuple(dim.dim_value for dim in kind.shape.dim)

    def sizes(self, tensor: gs.Tensor) -> list[Any] | None:
        """Return a tensor's shape as a list, or None if it is unknown.

        In the subclass `Sweep`, an item may be a symbol for a varying size, or None if unknown.
        """
        return None if (shape := self.shape(tensor)) is None else list(shape)

    def same_shape(self, one: gs.Tensor, other: gs.Tensor) -> bool:
        sizes = self.sizes(one)
        return sizes is not None and None not in sizes and sizes == self.sizes(other)

    def elements(self, tensor: gs.Tensor) -> int:
        shape = self.shape(tensor)
        return 0 if shape is None else math.prod(shape)

    def value(self, tensor: gs.Tensor) -> Array | None:
        return tensor.values if _is_small_constant(tensor) else self.values.get(tensor.name)

    def runs(self, graph: gs.Graph) -> Iterator[tuple[gs.Node, int]]:
        """Yield each node of a graph and its subgraphs, with the number of times that it runs.

        A Loop that a condition may end is counted as one trip.
        """
        for node in graph.nodes:
            yield node, 1
            is_counted = node.op == "Loop" and walk.optional(node, 1) is None
            trips = (self._trip_count(node) if is_counted else None) or 1
            for body in walk.bodies(node):
                yield from ((inner, trips * times) for inner, times in self.runs(body))

    def walk_branches(self, node: gs.Node) -> list[tuple[gs.Tensor, gs.Tensor]]:
        """Infer shapes in both branches of an If, and return the branches' outputs in pairs."""
        for branch in walk.bodies(node):
            try:
                self._walk(branch)
            except ShapeMismatch:  # That is harmless if the branch is not taken at these sizes.
                self.failing.add(id(branch))
        return list(zip(*(branch.outputs for branch in walk.bodies(node)), strict=True))

    def _walk(self, graph: gs.Graph) -> None:
        for node in walk.in_order(graph):
            if node.op == "If" and (condition := self.value(node.inputs[0])) is not None:
                branch = walk.branch(node, condition.item())
                self._walk(branch)
                for inner, outer in zip(branch.outputs, node.outputs, strict=True):
                    self._propagate(inner, outer)
            elif node.op == "If":
                self._either_branch(node)
            elif node.op in ("Loop", "Scan"):
                self._one_iteration(node)
            else:
                self._step(node)

    def _propagate(self, inner: gs.Tensor, outer: gs.Tensor) -> None:
        self.types[outer.name] = self._type(inner)
        if (value := self.value(inner)) is not None:
            self.values[outer.name] = value

    def _either_branch(self, node: gs.Node) -> None:
        for outer, (one, other) in zip(node.outputs, self.walk_branches(node), strict=True):
            if self.same_shape(one, other):
                self.types[outer.name] = self._type(one)

    def _one_iteration(self, node: gs.Node) -> None:
        """Infer the shapes in a Loop or Scan from one pass through its body.

        One pass is enough, since TensorRT requires loop-carried tensors to keep their shapes.
        """
        body, first = node.attrs["body"], 2 if node.op == "Loop" else 0
        carried = slice(first, len(node.inputs) - node.attrs.get("num_scan_inputs", 0))
        for inner, outer in zip(body.inputs[carried], node.inputs[carried], strict=False):
            self.types[inner.name] = self._type(outer)
        with suppress(ShapeMismatch):
            self._walk(body)
        ends = zip(node.inputs[carried], body.outputs[first // 2 :], node.outputs, strict=False)
        for start, end, result in ends:
            if self.same_shape(start, end):
                self.types[result.name] = self._type(end)
        if node.op == "Loop" and walk.optional(node, 1) is None:
            self._scan_outputs(node)

    def _scan_outputs(self, loop: gs.Node) -> None:
        """Infer the shapes of the scan outputs of a Loop that has a trip count and no condition."""
        if (count := self._trip_count(loop)) is None:
            return
        width = len(loop.inputs) - 2
        for row, result in zip(
            loop.attrs["body"].outputs[1 + width :], loop.outputs[width:], strict=False
        ):
            if (sizes := self.sizes(row)) is not None:
                kind = self._type(row).tensor_type.elem_type
                self.types[result.name] = helper.make_tensor_type_proto(kind, [count, *sizes])

    def _trip_count(self, loop: gs.Node) -> Any:
        count = self.value(loop.inputs[0])
        return None if count is None else max(count.item(), 0)

    def _type(self, tensor: gs.Tensor) -> onnx.TypeProto:
        return self.types.get(tensor.name) or value_info(tensor).type

    def _step(self, node: gs.Node) -> None:
        given = [tensor for tensor in node.inputs if tensor.name]
        types = {tensor.name: self._type(tensor) for tensor in given}
        values = {t.name: value for t in given if (value := self.value(t)) is not None}
        if not all(kind.WhichOneof("value") for kind in types.values()):
            return
        try:
            self.types |= _output_types(node, self.opset, types, values)
        except InferenceError as error:
            raise ShapeMismatch(node, first_line(error).split("] ")[-1]) from error
        shapes = [self.shape(tensor) for tensor in node.outputs if tensor.name]
        source = self.shape(given[0]) if given else None
        if any(size < 0 for shape in shapes for size in shape or ()):
            raise ShapeMismatch(node, f"its input of shape {list(source or ())} is too small")
        reshaped = shapes[0] if node.op == "Reshape" else None
        if source is not None and reshaped is not None and math.prod(source) != math.prod(reshaped):
            raise ShapeMismatch(node, f"{list(source)} does not reshape to {list(reshaped)}")
        is_small = all(s is not None and math.prod(s) <= LARGEST_INLINE for s in shapes)
        if node.op in ("Shape", "Size") and source is not None:
            part = source[node.attrs.get("start", 0) : node.attrs.get("end")]
            result = part if node.op == "Shape" else math.prod(source)
            self.values[node.outputs[0].name] = np.array(result, np.int64)
        elif is_small and len(values) == len(types) and not random_ops.draws(node):
            self.values |= evaluate(node, self.opset, values)


def evaluate(node: gs.Node, opset: int, values: Arrays) -> Arrays:
    """Evaluate one node with ONNX's reference implementation. Return {} if that fails."""
    from onnx.reference import ReferenceEvaluator

    proto = node_proto(node, {}, [tensor.name for tensor in node.inputs])
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets={"": opset}).run(None, values)
    except Exception:  # The evaluator can raise anything. The values then stay unknown.
        return {}
    pairs = zip(node.outputs, results, strict=False)
    return {t.name: np.asarray(v) for t, v in pairs if isinstance(v, np.ndarray | np.generic)}


def _output_types(
    node: gs.Node, opset: int, types: dict[str, onnx.TypeProto], values: Arrays
) -> dict[str, onnx.TypeProto]:
    if node.domain or walk.bodies(node) or not onnx.defs.has(node.op, opset):
        return {}
    proto = node_proto(node, {}, [tensor.name for tensor in node.inputs])
    data = {name: numpy_helper.from_array(value, name) for name, value in values.items()}
    if node.op == "STFT" and len(types[signal := node.inputs[0].name].tensor_type.shape.dim) == 2:
        # torch exports a real signal as [batch, length], but ONNX requires [batch, length, 1].
        types = types | {signal: deepcopy(types[signal])}
        types[signal].tensor_type.shape.dim.add(dim_value=1)
    try:
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, opset),
            proto,
            types | {"": onnx.TypeProto()},
            data,
            opset_imports=[helper.make_opsetid("", opset)],
        )
    except onnx.checker.ValidationError:
        return {}


def _is_small_constant(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant) and tensor.values.size <= LARGEST_INLINE


def _types_in(graph: onnx.GraphProto) -> list[tuple[str, onnx.TypeProto]]:
    found = [(info.name, info.type) for info in (*graph.value_info, *graph.input, *graph.output)]
    nested = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return found + [pair for body in nested for pair in _types_in(body)]


def _assign(tensor: gs.Variable, kind: onnx.TypeProto) -> None:
    if kind.HasField("sequence_type") or kind.HasField("optional_type"):
        tensor.type = kind.WhichOneof("value")
    if kind.tensor_type.elem_type:
        tensor.dtype = helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    if kind.tensor_type.HasField("shape"):
        dims = kind.tensor_type.shape.dim
        tensor.shape = [
            d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims
        ]
