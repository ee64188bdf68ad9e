"""Builds nodes so that a rewrite reads like its formula: `op.Mul(x, op.Sigmoid(x))`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx.shape_inference import InferenceError

from trtbuild.graph import walk
from trtbuild.graph.sizes import shapes


class Ops:
    """Adds ONNX nodes to `graph`, with names that start with `stem`.

    For example, `op.Add(x, 1)` adds an Add node and returns its output. An operand may be a tensor,
    an array, None for an omitted input, or Python numbers, which take the dtype of the op's other
    operands. Each output gets its dtype and shape if ONNX can infer them.
    """

    def __init__(self, graph: gs.Graph, stem: str) -> None:
        self.graph, self.stem = graph, stem
        self._numbers = itertools.count()

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.node, op)

    def node(
        self, op: str, *operands: Any, outputs: int = 1, domain: str | None = None, **attrs: Any
    ) -> Any:
        """Add a node, and return its output, or a list of them if `outputs` is more than 1.

        `axes` may be passed as a keyword, whether this opset makes it an attribute or an input.
        """
        name = self._name(op)
        if op.startswith(("Reduce", "Squeeze", "Unsqueeze")) and "axes" in attrs:
            schema = onnx.defs.get_schema(op, self.graph.opset)
            if "axes" not in schema.attributes:
                operands += (attrs.pop("axes"),)
        inputs = [self._operand(op, operands, index) for index in range(len(operands))]
        results = [gs.Variable(f"{name}:{index}") for index in range(outputs)]
        given = {key: value for key, value in attrs.items() if value is not None}
        node = gs.Node(op, name, given, inputs, results, domain)
        self.graph.nodes.append(node)
        # Inference may fail on symbolic shapes. The ONNX checker validates the graph later.
        with suppress(InferenceError):
            shapes.infer_node(node, self.graph.opset)
        return results[0] if outputs == 1 else results

    def constant(self, values: Any, dtype: Any = None) -> gs.Constant:
        return gs.Constant(self._name("constant"), np.asarray(values, dtype))

    def cast(self, tensor: gs.Tensor, dtype: Any) -> gs.Tensor:
        if walk.is_dtype(tensor, dtype):
            return tensor
        if isinstance(tensor, gs.Constant):
            return self.constant(tensor.values.astype(dtype))
        result = self.Cast(tensor, to=walk.onnx_dtype(dtype))
        result.dtype = np.dtype(dtype)
        return result

    def size(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        """Return the size of one axis as an int64 vector of length 1, constant if it is static."""
        if tensor.shape is not None and isinstance(tensor.shape[axis], int):
            return self.constant([tensor.shape[axis]], np.int64)
        return self.Gather(self.Shape(tensor), [axis % len(tensor.shape) if tensor.shape else axis])

    def shape(self, *sizes: gs.Tensor | int) -> gs.Tensor:
        """Build a shape tensor from sizes, each of which is an int or a 1-D int64 tensor."""
        parts = [self.constant([s], np.int64) if isinstance(s, int) else s for s in sizes]
        if all(isinstance(part, gs.Constant) for part in parts):
            return self.constant(np.concatenate([part.values for part in parts]))
        return self.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def replace(self, old: gs.Variable, new: gs.Tensor) -> None:
        """Make `old` hold the value of `new`, keeping the name and the consumers of `old`."""
        old.inputs.clear()
        if isinstance(new, gs.Constant) and not any(old is t for t in self.graph.outputs):
            old.to_constant(new.values)
        elif new.inputs and not new.outputs and new.name.startswith(f"{self.stem}/"):
            walk.replace_output(new, old)
        else:
            self.graph.nodes.append(gs.Node("Identity", self._name("Identity"), {}, [new], [old]))

    def _name(self, kind: str) -> str:
        return f"{self.stem}/{kind}_{next(self._numbers)}"

    def _operand(self, op: str, operands: Sequence[Any], index: int) -> gs.Tensor:
        operand = operands[index]
        if operand is None:
            return gs.Variable.empty()
        if isinstance(operand, gs.Tensor):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        slots = onnx.defs.get_schema(op, self.graph.opset).inputs
        kinds = [slots[min(place, len(slots) - 1)].type_str for place in range(len(operands))]
        for other, kind in zip(operands, kinds, strict=True):
            if kind == kinds[index] and isinstance(other, gs.Tensor | np.ndarray | np.generic):
                return self.constant(operand, walk.dtype_of(other))
        plain = np.asarray(operand)
        if plain.dtype.kind == "f" and plain.size:
            return self.constant(plain, np.float32)
        return self.constant(plain, bool if plain.dtype == bool else np.int64)
