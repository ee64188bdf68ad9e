"""Defines `Formula`, which rewrite rules use to add ONNX nodes to a graph.

It extends `Ops` with constant folding and numpy-like helpers. A rule can thus be written once, for
dynamic shapes: when the shapes are static, its index arithmetic folds into constants. Wherever a
method takes a size, it accepts an int or an int64 tensor of shape [1].
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.io.skeleton import LARGEST_INLINE
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes

Size: TypeAlias = gs.Tensor | int

END = np.iinfo(np.int32).max
"""The `end` value that makes a Slice run to the end of the axis."""

_LARGEST_FOLDED = 1 << 22  # elements
_REPEATING = ("ConstantOfShape", "Expand", "Tile")  # These are cheaper to compute than to store.
_NEVER_FOLDED = ("Bernoulli", "DequantizeLinear", "Multinomial", "QuantizeLinear", "Random")


class Formula(Ops):
    def node(self, op: str, *operands: Any, **attrs: Any) -> Any:
        results = super().node(op, *operands, **attrs)
        made = results if isinstance(results, list) else [results]
        values = _values_of(made[0].inputs[0], self.graph.opset)
        if all(tensor.name in values for tensor in made):
            walk.detach(self.graph.nodes.pop())
            for tensor in made:
                tensor.to_constant(np.asarray(values[tensor.name], walk.dtype_of(tensor), "C"))
        return results

    def clone(self, node: gs.Node, *operands: Any, **changes: Any) -> list[gs.Tensor]:
        """Add a copy of `node` with other operands or attributes, and return the copy's outputs.

        An attribute that is given as None is removed.
        """
        count, attrs = len(node.outputs), node.attrs | changes
        results = self.node(node.op, *(operands or node.inputs), outputs=count, **attrs)
        for body in [name for name, value in attrs.items() if isinstance(value, gs.Graph)]:
            # The copy owns the subgraph now, so removing `node` must not clear it.
            del node.attrs[body]
        return [results] if count == 1 else results

    def like(self, tensor: gs.Tensor, values: Any) -> gs.Constant:
        """Return `values` as a constant with the dtype of `tensor`."""
        return self.constant(values, walk.dtype_of(tensor))

    def sizes(self, tensor: gs.Tensor) -> list[gs.Tensor]:
        return [self.size(tensor, axis) for axis in range(len(tensor.shape))]

    def product(self, sizes: Sequence[Size]) -> gs.Tensor:
        return reduce(self.Mul, sizes) if len(sizes) > 1 else self.shape(*sizes or [1])

    def arange(self, count: Size) -> gs.Tensor:
        return self.Range(0, self.Squeeze(self.shape(count), [0]), 1)

    def along(self, vector: gs.Tensor, axis: int, rank: int) -> gs.Tensor:
        """Unsqueeze a vector so that it broadcasts along `axis` of a tensor of rank `rank`."""
        trailing = list(range(-(rank - 1 - axis % rank), 0))
        return self.Unsqueeze(vector, trailing) if trailing else vector

    def positions(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        """Return the indices 0, 1, 2... along one axis, shaped to broadcast against `tensor`."""
        return self.along(self.arange(self.size(tensor, axis)), axis, len(tensor.shape))

    def reshape(self, tensor: gs.Tensor, *sizes: Size) -> gs.Tensor:
        result = self.Reshape(tensor, self.shape(*sizes) if sizes else np.zeros(0, np.int64))
        # ONNX infers no size at all from a partly computed shape, so fill in the known ones.
        if result.shape is None or not any(result.shape):
            known = [size if isinstance(size, int) else walk.scalar(size) for size in sizes]
            # If one argument holds several sizes, the rank is left to shape inference.
            is_one_each = all(isinstance(s, int) or list(s.shape or [1]) == [1] for s in sizes)
            if isinstance(result, gs.Variable) and is_one_each:
                result.shape = [None if size in (-1, 0) else size for size in known]
        return result

    def slice(self, tensor: gs.Tensor, axis: int, start: Size, end: Size = END) -> gs.Tensor:
        return self.Slice(tensor, self.shape(start), self.shape(end), [axis], [1])

    def pad(
        self, tensor: gs.Tensor, widths: Mapping[int, tuple[Size, Size]], value: Any = 0
    ) -> gs.Tensor:
        """Pad a tensor with `value`. `widths` maps an axis to its (before, after) amounts."""
        pairs = [widths.get(axis, (0, 0)) for axis in range(len(tensor.shape))]
        pads = self.shape(*(pair[side] for side in (0, 1) for pair in pairs))
        if isinstance(pads, gs.Constant) and not pads.values.any():
            return tensor
        return self.Pad(tensor, pads, self.like(tensor, value))

    def resized(self, tensor: gs.Tensor, axis: int, size: Size, fill: Any = 0) -> gs.Tensor:
        """Crop or pad the end of one axis so that its length is `size`."""
        missing = self.Sub(self.shape(size), self.size(tensor, axis))
        if walk.scalar(missing) == 0:
            return tensor
        return self.slice(self.pad(tensor, {axis: (0, self.Max(missing, 0))}, fill), axis, 0, size)

    def moveaxis(self, tensor: gs.Tensor, source: int, destination: int) -> gs.Tensor:
        order = list(range(len(tensor.shape)))
        order.insert(destination % len(order), order.pop(source))
        return tensor if order == sorted(order) else self.Transpose(tensor, perm=order)

    def stack(self, tensors: Sequence[gs.Tensor], axis: int) -> gs.Tensor:
        return self.Concat(*(self.Unsqueeze(tensor, [axis]) for tensor in tensors), axis=axis)

    def select(self, condition: gs.Tensor, one: gs.Tensor, other: gs.Tensor) -> gs.Tensor:
        """Compute Where, also for bool values, which neither TensorRT nor onnxruntime takes."""
        if walk.is_dtype(one, bool):
            return self.Or(self.And(condition, one), self.And(self.Not(condition), other))
        return self.Where(condition, one, other)

    def clamp(self, tensor: gs.Tensor, low: Any, high: Any) -> gs.Tensor:
        return self.Min(self.Max(tensor, low), high)

    def linear_tap(
        self, at: gs.Tensor, pixel: gs.Tensor, size: gs.Tensor, index_dtype: Any
    ) -> list[gs.Tensor]:
        """Return a pixel's index along one axis, and its weight in linear interpolation at `at`.

        The weight is 0 if the pixel lies outside the axis, whose length is `size`.
        """
        inside = self.clamp(pixel, 0.0, self.Sub(size, 1.0))
        is_inside = self.Equal(inside, pixel)
        weight = self.Where(is_inside, self.Sub(1.0, self.Abs(self.Sub(at, pixel))), 0.0)
        return [self.cast(inside, index_dtype), weight]

    def polynomial(self, tensor: gs.Tensor, coefficients: Sequence[float]) -> gs.Tensor:
        """Evaluate a polynomial, given its coefficients from the highest power down."""
        result = self.like(tensor, coefficients[0])
        for coefficient in coefficients[1:]:
            result = self.Add(self.Mul(result, tensor), coefficient)
        return result

    def from_start(self, index: gs.Tensor, size: gs.Tensor) -> gs.Tensor:
        """Convert negative indices to non-negative int64 ones, for an axis of length `size`."""
        index = self.cast(index, np.int64)
        return self.Where(self.Less(index, 0), self.Add(index, size), index)

    def paste(self, body: gs.Graph, arguments: Sequence[gs.Tensor] = ()) -> list[gs.Tensor]:
        """Inline a copy of the subgraph `body` with these inputs, and return the copy's outputs."""
        return self._paste(body, dict(zip(map(id, body.inputs), arguments, strict=True)))

    def _paste(self, body: gs.Graph, copies: dict[int, gs.Tensor]) -> list[gs.Tensor]:
        for node in body.nodes:
            inputs = [copies.get(id(tensor), tensor) for tensor in node.inputs]
            if node.op == "If" and (condition := walk.scalar(inputs[0])) is not None:
                results = self._paste(walk.branch(node, condition), copies)
            elif node.op == "CastLike" and (dtype := walk.dtype_of(inputs[1])) is not None:
                results = [self.cast(inputs[0], dtype)]
            else:
                attrs = {
                    name: self._copy(value, copies) if isinstance(value, gs.Graph) else value
                    for name, value in node.attrs.items()
                }
                made = self.node(
                    node.op, *inputs, outputs=len(node.outputs), domain=node.domain, **attrs
                )
                results = made if isinstance(made, list) else [made]
            for old, new in zip(node.outputs, results, strict=True):
                copies[id(old)] = new
                # ONNX cannot infer the dtype of a custom op's output, so keep the old one.
                if isinstance(new, gs.Variable) and new.dtype is None:
                    new.dtype, new.type = old.dtype, old.type
        return [copies.get(id(tensor), tensor) for tensor in body.outputs]

    def _copy(self, body: gs.Graph, copies: dict[int, gs.Tensor]) -> gs.Graph:
        inputs = [gs.Variable(self._name("input"), t.dtype, t.shape, t.type) for t in body.inputs]
        copy = gs.Graph([], inputs, name=body.name, opset=self.graph.opset)
        copies |= zip(map(id, body.inputs), inputs, strict=True)
        copy.outputs = Formula(copy, self._name("body"))._paste(body, copies)
        return copy


def _values_of(node: gs.Node, opset: int) -> dict[str, Any]:
    """Constant-fold a node: return its outputs by name, or {} if they are unknown or too large."""
    given = [tensor for tensor in node.inputs if tensor.name]
    if node.op in ("Shape", "Size") and given[0].shape is not None:
        sizes = given[0].shape[node.attrs.get("start", 0) : node.attrs.get("end")]
        if walk.is_static(sizes):
            return {node.outputs[0].name: sizes if node.op == "Shape" else math.prod(sizes)}
    if node.domain or node.op.startswith(_NEVER_FOLDED) or walk.bodies(node):
        return {}
    if not all(isinstance(tensor, gs.Constant) for tensor in given):
        return {}
    allowed = LARGEST_INLINE if node.op in _REPEATING else _LARGEST_FOLDED
    allowed = max([allowed, *(tensor.values.size for tensor in given)])
    if not all(walk.is_static(t.shape) and math.prod(t.shape) <= allowed for t in node.outputs):
        return {}
    return shapes.evaluate(node, opset, {tensor.name: tensor.values for tensor in given})
