"""Carries the dtypes that TensorRT cannot compute in, in ones that it can.

Integers keep their wrap-around. A tensor keeps its own dtype only where it is a binding or meets
an op that takes no other, such as DequantizeLinear; a cast joins the two.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import schemas, walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context

_CARRIERS = {
    "float64": "float32",
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("uint32", "uint64"), "int64"),
}
_MAY_OVERFLOW = frozenset(
    "Abs Add CumSum Div Einsum MatMul Mul Neg Pow ReduceProd ReduceSum Sub".split()
)
_NEED_THEIR_DTYPE = ("BitCast", "BitShift", "DequantizeLinear", "QuantizeLinear")


def carry(graph: gs.Graph, context: Context) -> None:
    moved = [
        (scope, node)
        for scope in walk.graphs(graph)
        for node in scope.nodes
        if any(map(_carrier, (*node.inputs, *node.outputs))) and _can_move(node, graph)
    ]
    if not moved:
        return
    twins = {id(t): _twin(t) for t in walk.tensors(graph) if _carrier(t)}
    remade = {id(tensor) for _, node in moved for tensor in node.outputs}
    remade |= {id(t) for _, node in moved for body in walk.bodies(node) for t in body.inputs}
    for scope in list(walk.graphs(graph)):
        for own in [*scope.inputs, *(t for node in scope.nodes for t in node.outputs)]:
            if id(own) in twins and id(own) not in remade:
                _join(scope, own, twins[id(own)])
    for scope, node in moved:
        dtype = next(walk.dtype_of(t) for t in (*node.inputs, *node.outputs) if _carrier(t))
        context.changes[f"{dtype} as {_CARRIERS[str(dtype)]}"] += 1
        _move(scope, node, twins)
    walk.tidy(graph)
    shapes.infer(graph)


def _carrier(tensor: gs.Tensor) -> str | None:
    return _CARRIERS.get(str(walk.dtype_of(tensor)))


def _can_move(node: gs.Node, graph: gs.Graph) -> bool:
    slots = schemas.slots(node, graph.opset)
    if slots is None or node.op in _NEED_THEIR_DTYPE or _is_a_legal_cast(node, graph):
        return False
    pairs = zip((*node.inputs, *node.outputs), (*slots[0], *slots[1]), strict=True)
    return all(slot.takes(carrier) for tensor, slot in pairs if (carrier := _carrier(tensor)))


def _is_a_legal_cast(node: gs.Node, graph: gs.Graph) -> bool:
    """TensorRT casts an 8-bit binding from and to floats, and to nothing else."""
    if node.op != "Cast":
        return False
    source, result = node.inputs[0], node.outputs[0]
    if walk.is_dtype(source, "int8", "uint8") and walk.is_dtype(result, "float32", "float16"):
        maker = walk.producer(source)
        return not _can_move(maker, graph) if maker else any(source is t for t in graph.inputs)
    return (
        walk.is_dtype(result, "int8", "uint8")
        and walk.is_dtype(source, "float32", "float16")
        and all(user.op in _NEED_THEIR_DTYPE for user in result.outputs)
    )


def _twin(tensor: gs.Tensor) -> gs.Tensor:
    dtype = np.dtype(_carrier(tensor))
    if not isinstance(tensor, gs.Constant):
        return gs.Variable(f"{tensor.name}/{dtype}", dtype, tensor.shape)
    values = tensor.values
    if dtype.kind == "f":  # the largest float64 is a common stand-in for infinity
        largest = np.finfo(dtype).max
        values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
    return gs.Constant(f"{tensor.name}/{dtype}", values.astype(dtype))


def _join(scope: gs.Graph, source: gs.Tensor, result: gs.Variable) -> None:
    op = Ops(scope, f"{result.name}/join")
    is_narrow = any(walk.is_dtype(tensor, "int8", "uint8") for tensor in (source, result))
    op.replace(result, op.cast(op.cast(source, np.float32) if is_narrow else source, result.dtype))


def _move(scope: gs.Graph, node: gs.Node, twins: dict[int, gs.Tensor]) -> None:
    source = walk.dtype_of(node.inputs[0]) if node.inputs else None
    node.inputs = [twins.get(id(tensor), tensor) for tensor in node.inputs]
    for name, value in node.attrs.items():
        if isinstance(value, gs.Constant) and _carrier(value):
            node.attrs[name] = _twin(value)
        elif name in ("to", "dtype") and (carrier := _carrier(node.outputs[0])):
            node.attrs[name] = walk.onnx_dtype(carrier)
    for body in walk.bodies(node):
        for own in [tensor for tensor in body.inputs if id(tensor) in twins]:
            _join(body, twins[id(own)], own)
        body.inputs = [twins.get(id(tensor), tensor) for tensor in body.inputs]
        body.outputs = [twins.get(id(tensor), tensor) for tensor in body.outputs]
    for index, own in enumerate(node.outputs):
        if (twin := twins.get(id(own))) is None:
            continue
        node.outputs[index] = twin
        dtype: Any = walk.dtype_of(own)
        narrows = node.op == "Cast" and source is not None and not np.can_cast(source, dtype)
        if dtype.itemsize < 8 and (node.op in _MAY_OVERFLOW or narrows):
            node.outputs[index] = exact = gs.Variable(f"{twin.name}/exact", twin.dtype, twin.shape)
            op = Ops(scope, exact.name)
            op.replace(twin, _wrapped(op, exact, dtype))
        _join(scope, twin, own)


def _wrapped(op: Ops, exact: gs.Tensor, dtype: Any) -> gs.Tensor:
    lowest, count = int(np.iinfo(dtype).min), 1 << 8 * dtype.itemsize
    if lowest == 0:
        return op.Mod(exact, count)
    return op.Add(op.Mod(op.Sub(exact, lowest), count), lowest)
