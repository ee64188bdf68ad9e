"""Looks up which dtypes ONNX's operator schemas allow for each input and output of a node."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from trtbuild.graph import walk


@dataclass(frozen=True)
class Slot:
    """The type constraint on one input or output of an op."""

    variable: str
    """The schema's type variable, such as `T`. Slots that share one must have the same dtype."""
    dtypes: frozenset[str]
    """The allowed dtypes, as ONNX names them: `float`, `float16`, `int32`."""

    def takes(self, dtype: Any) -> bool:
        return onnx.TensorProto.DataType.Name(walk.onnx_dtype(dtype)).lower() in self.dtypes


def slots(node: gs.Node, opset: int) -> tuple[list[Slot], list[Slot]] | None:
    """Return the type constraints of a node's inputs and outputs, or None for a non-standard op."""
    formal = None if node.domain else _formal_slots(node.op, opset)
    if formal is None:
        return None
    inputs, outputs = formal  # The last input or output may be variadic.
    return (
        [inputs[min(index, len(inputs) - 1)] for index in range(len(node.inputs))],
        [outputs[min(index, len(outputs) - 1)] for index in range(len(node.outputs))],
    )


@cache
def _formal_slots(op: str, opset: int) -> tuple[list[Slot], list[Slot]] | None:
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    inputs, outputs = (
        [Slot(p.type_str, frozenset(t.removeprefix("tensor(")[:-1] for t in p.types)) for p in side]
        for side in (schema.inputs, schema.outputs)
    )
    return inputs, outputs
