"""Checks a node against `targets/table.py`, the list of what each TensorRT parser gets wrong."""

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
    """Return the known problems that the target's ONNX parser has with this node.

    Each is a row of `FORMS` in `targets/table.py`. To check a precision change in advance, list
    tensors in `lowered`: they are treated as if they had the dtype `to`, such as "float16".
    """
    if node.domain or not (rows := _rows(node.op, target)):
        return []
    facts = _facts(node, dict.fromkeys(map(id, lowered), to))
    return [row for row in rows if row.matches(facts)]


def explain(row: Form, op: str, target: Target) -> str:
    form = f"{op} {row.when}".rstrip()
    return f"{target} misreads {form}: {row.wrong}" if row.wrong else f"{target} refuses {form}"


@cache
def _rows(op: str, target: Target) -> tuple[Form, ...]:
    return tuple(r for name, r in FORMS.items() if op in r.ops.split() and target.has_fault(name))


def _facts(node: gs.Node, dtypes: dict[int, str]) -> NodeFacts:
    def operand(tensor: gs.Tensor) -> Operand:
        actual = walk.dtype_of(tensor)
        dtype = dtypes.get(id(tensor), "" if actual is None else actual.name)
        producer = walk.producer(tensor, "Constant")
        values = walk.constant(producer.attrs.get("value") if producer else tensor)
        return Operand(dtype, tensor.shape, values)

    inputs = [operand(tensor) if tensor.name else None for tensor in node.inputs]
    return NodeFacts(node.op, node.attrs, inputs, sum(bool(t.name) for t in node.outputs))
