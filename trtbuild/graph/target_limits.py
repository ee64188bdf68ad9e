"""Finds the rows of the targets' table that a node falls under."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.targets.row_types import Form, NodeFacts, Operand
from trtbuild.targets.table import FORMS
from trtbuild.targets.target import Target


def faults(
    node: gs.Node, target: Target, lowered: Collection[gs.Tensor] = (), to: str = ""
) -> list[Form]:
    """What the target would get wrong about a node, once the `lowered` tensors have dtype `to`."""
    rows = () if node.domain else _rows(node.op, target)
    facts = _facts(node, dict.fromkeys(map(id, lowered), to)) if rows else None
    return [row for row in rows if facts and row.matches(facts)]


def explain(row: Form, op: str, target: Target) -> str:
    form = f"{op} {row.when}".rstrip()
    return f"{target} misreads {form}: {row.wrong}" if row.wrong else f"{target} refuses {form}"


@cache
def _rows(op: str, target: Target) -> tuple[Form, ...]:
    return tuple(r for name, r in FORMS.items() if op in r.ops.split() and target.has_fault(name))


def _facts(node: gs.Node, dtypes: dict[int, str]) -> NodeFacts:
    def operand(tensor: gs.Tensor) -> Operand:
        own = walk.dtype_of(tensor)
        dtype = dtypes.get(id(tensor), "" if own is None else own.name)
        maker = walk.producer(tensor, "Constant")
        values = walk.constant(maker.attrs.get("value") if maker else tensor)
        return Operand(dtype, tensor.shape, values)

    inputs = [operand(tensor) if tensor.name else None for tensor in node.inputs]
    return NodeFacts(node.op, node.attrs, inputs, sum(bool(t.name) for t in node.outputs))
