"""Computes every tensor's shape for all the input shapes in a profile at once.

This can prove, for example, that two tensors always have the same size. Each dynamic dimension is a
numpy array of all its values, on a separate axis. A derived size, such as `height * width`, is
computed from those arrays by broadcasting. Each distinct array gets a symbol, which ONNX's shape
inference propagates. `size_rules` handles the ops that compute new sizes.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.sizes import size_rules
from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace, evaluate
from trtbuild.graph.sizes.size_rules import Size
from trtbuild.recipe.dim_expressions import names_in, size_at
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec

_MAX_POINTS = 1 << 22  # A size that needs a larger array is treated as unknown.
_LONGEST_VALUE = 64  # elements
_MOVING = frozenset("Concat Expand Gather Identity Reshape Slice Split Squeeze Unsqueeze".split())
_REDUCING = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


@dataclass
class Sweep(Trace):
    """Holds each tensor's shape for every input shape in a profile, with symbols for varying sizes.

    `sizes` returns such symbolic shapes. `shape` and `value` return None unless the result is the
    same across the whole profile.
    """

    tables: dict[str, Array | None] = field(default_factory=dict)
    """The array of sizes that each symbol names, or None if the array would be too large."""
    formulas: dict[str, Array] = field(default_factory=dict)
    """The values of the small tensors that are computed from shapes, as arrays of `Size`."""
    _computed: dict[Hashable, Size] = field(default_factory=dict)

    @classmethod
    def over(cls, graph: gs.Graph, inputs: Sequence[TensorSpec], profile: Profile) -> Sweep:
        sweep, specs = cls(graph.opset), {spec.name: spec for spec in inputs}
        dimensions = {}
        for axis, (name, span) in enumerate(profile.items()):
            sizes = span.sizes
            table = None
            if len(sizes) <= _MAX_POINTS:
                table = np.arange(span.min, sizes.stop, span.step).reshape(-1, *[1] * axis)
            dimensions[name] = sweep._intern(table)
        for tensor in graph.inputs:
            spec = specs[tensor.name]
            sweep._set_sizes(tensor, [sweep._declared(size, dimensions) for size in spec.shape])
            if spec.values is not None:
                values = [sweep._declared(value, dimensions) for value in spec.values]
                sweep._set_formula(tensor, np.array(values, object).reshape(spec.shape))
        with suppress(ShapeMismatch):  # The shapes after a failing node stay unknown.
            sweep._walk(graph)
        return sweep

    def sizes(self, tensor: gs.Tensor) -> list[Size] | None:
        kind = self._type(tensor).tensor_type
        if not kind.HasField("shape"):
            return None
        return [
            dim.dim_value
            if dim.HasField("dim_value")
            else (dim.dim_param if dim.dim_param in self.tables else None)
            for dim in kind.shape.dim
        ]

    def items(self, tensor: gs.Tensor) -> list[Size] | None:
        """Return the elements of a small tensor, such as a shape vector, or None if unknown.

        Each element is a number, or a symbol if it varies across the profile.
        """
        formula = self._formula(tensor)
        return None if formula is None else formula.ravel().tolist()

    def compute(self, function: Callable[..., Any], *sizes: Size, key: Hashable = None) -> Size:
        """Apply a numpy function to symbolic or constant sizes, and return the resulting size.

        Results are cached by `key`, or else by `function`, so `key` must cover whatever else the
        function depends on.
        """
        if None in sizes:
            return None
        key = key or function, *sizes
        if key not in self._computed:
            tables: list[Any] = [self.tables[s] if isinstance(s, str) else s for s in sizes]
            is_known = all(table is not None for table in tables)
            fits = is_known and np.broadcast(*tables).size <= _MAX_POINTS
            with np.errstate(all="ignore"):
                self._computed[key] = self._intern(function(*tables) if fits else None)
        return self._computed[key]

    def product(self, sizes: Sequence[Size]) -> Size:
        return reduce(partial(self.compute, operator.mul), sizes, 1)

    def _declared(self, size: int | str | None, dimensions: Mapping[str, Size]) -> Size:
        """Convert a size from the recipe, such as `4`, `batch` or `past + new`, to a `Size`."""
        if not isinstance(size, str):
            return size
        names = names_in(size, dimensions)

        def function(*tables: Any) -> Any:
            return size_at(size, dict(zip(names, tables, strict=True)))

        operands = [dimensions.get(name) for name in names]
        return operands[0] if names == [size] else self.compute(function, *operands, key=size)

    def _intern(self, table: Any) -> Size:
        """Return the symbol for an array of sizes, or a number if all its entries are equal."""
        symbol = f"#{len(self.tables)}"
        if table is not None:
            table = np.asarray(table)
            for axis in range(table.ndim):
                if (table == (first := table.take([0], axis))).all():
                    table = first
            if table.size == 1:
                return table.item()
            digest = hashlib.sha256(table.tobytes()).hexdigest()
            symbol = f"#{table.dtype}{np.trim_zeros([n - 1 for n in table.shape], 'f')}{digest}"
        self.tables[symbol] = table
        return symbol

    def _set_sizes(self, tensor: gs.Tensor, sizes: Sequence[Size]) -> None:
        kind = self._type(tensor).tensor_type.elem_type
        self.types[tensor.name] = helper.make_tensor_type_proto(kind, sizes)

    def _formula(self, tensor: gs.Tensor) -> Array | None:
        value = self.value(tensor)
        if value is not None and value.size <= _LONGEST_VALUE:
            return value.astype(object)
        return self.formulas.get(tensor.name)

    def _set_formula(self, tensor: gs.Tensor, formula: Any) -> None:
        formula = np.asarray(formula, object)
        if any(each is None or isinstance(each, str) for each in formula.flat):
            self.formulas[tensor.name] = formula
        else:
            self.values[tensor.name] = formula.astype(self._dtype(tensor))

    def _dtype(self, tensor: gs.Tensor) -> Any:
        return helper.tensor_dtype_to_np_dtype(self._type(tensor).tensor_type.elem_type)

    def _propagate(self, inner: gs.Tensor, outer: gs.Tensor) -> None:
        super()._propagate(inner, outer)
        if inner.name in self.formulas:
            self.formulas[outer.name] = self.formulas[inner.name]

    def _trip_count(self, loop: gs.Node) -> Size:
        (count,) = self.items(loop.inputs[0]) or [None]
        return self.compute(np.maximum, count, 0)

    def _either_branch(self, node: gs.Node) -> None:
        """Give each output of an If the sizes that its condition selects, axis by axis."""
        (condition,) = self.items(node.inputs[0]) or [None]
        self.walk_branches(node)
        sides = (walk.branch(node, taken).outputs for taken in (True, False))
        for outer, one, other in zip(node.outputs, *sides, strict=True):
            first, second = self.sizes(one), self.sizes(other)
            if first is not None and second is not None and len(first) == len(second):
                self.types[outer.name] = self._type(one)
                pairs = zip(first, second, strict=True)
                select = partial(self.compute, np.where, condition)
                self._set_sizes(outer, [a if a == b else select(a, b) for a, b in pairs])

    def _step(self, node: gs.Node) -> None:
        super()._step(node)
        if node.domain or not all(self._type(t).tensor_type.elem_type for t in node.outputs[:1]):
            return
        if self.shape(node.outputs[0]) is None:
            operands = size_rules.NodeSizes(
                node, self.sizes, self.items, self.compute, self.product
            )
            for tensor, sizes in zip(node.outputs, size_rules.output_sizes(operands), strict=False):
                inferred = self.sizes(tensor) or sizes
                pairs = zip(inferred, sizes, strict=True)
                self._set_sizes(tensor, [new if old is None else old for old, new in pairs])
        shape = self.shape(node.outputs[0])
        is_small = shape is not None and math.prod(shape) <= _LONGEST_VALUE
        if is_small and self.value(node.outputs[0]) is None:
            for tensor, formula in zip(node.outputs, self._results(node), strict=False):
                self._set_formula(tensor, formula)

    def _results(self, node: gs.Node) -> list[Any]:
        if node.op in ("Shape", "Size"):
            if (sizes := self.sizes(node.inputs[0])) is None:
                return []
            part = sizes[node.attrs.get("start", 0) : node.attrs.get("end")]
            return [part if node.op == "Shape" else self.product(sizes)]
        given = [tensor for tensor in node.inputs if tensor.name]
        formulas: list[Any] = [self._formula(tensor) for tensor in given]
        if not given or any(formula is None for formula in formulas):
            return []
        if node.op in size_rules.ELEMENTWISE:
            return [np.frompyfunc(partial(self._element, node), len(given), 1)(*formulas)]
        if node.op in _REDUCING and formulas[0].ndim == 1 and formulas[0].size:
            pair = [gs.Variable(name, self._dtype(given[0])) for name in ("left", "right")]
            step = gs.Node(_REDUCING[node.op], inputs=pair, outputs=[gs.Variable("result")])
            total = reduce(partial(self._element, step), formulas[0])
            return [np.full(self.shape(node.outputs[0]) or (), total, object)]
        return self._moved(node, formulas) if node.op in _MOVING else []

    def _element(self, node: gs.Node, *operands: Size) -> Size:
        given = [tensor for tensor in node.inputs if tensor.name]
        dtypes = [self._dtype(tensor) for tensor in given]

        def function(*tables: Any) -> Any:
            values = {
                t.name: np.asarray(v, d) for t, v, d in zip(given, tables, dtypes, strict=True)
            }
            return evaluate(node, self.opset, values).get(node.outputs[0].name)

        slots = tuple(bool(tensor.name) for tensor in node.inputs)
        return self.compute(function, *operands, key=(node.op, repr(node.attrs), slots, *dtypes))

    def _moved(self, node: gs.Node, formulas: list[Array]) -> list[Array]:
        """Evaluate an op that only rearranges elements, such as Gather, on symbolic sizes.

        ONNX cannot evaluate symbols. So the op is run on their indices, which are then mapped back.
        """
        moved = formulas if node.op == "Concat" else formulas[:1]
        given = [tensor for tensor in node.inputs if tensor.name]
        values: dict[str, Any] = {t.name: self.value(t) for t in given[len(moved) :]}
        if any(value is None for value in values.values()):
            return []
        elements: list[Size] = []
        for tensor, formula in zip(given, moved, strict=False):
            values[tensor.name] = len(elements) + np.arange(formula.size).reshape(formula.shape)
            elements += formula.flat
        positions = evaluate(node, self.opset, values).values()
        return [np.array(elements, object)[each] for each in positions]
