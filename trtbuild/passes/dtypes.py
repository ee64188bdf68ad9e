"""Computes in a supported dtype wherever the graph uses one that TensorRT has no kernels for.

float64 becomes float32, and small or unsigned integers become int32 or int64, with their overflow
behaviour preserved. A tensor keeps its original dtype, through a cast, only as a graph input or
output, or for an op that requires it, such as DequantizeLinear.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import schemas, walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context

_SUPPORTED_DTYPE = {
    "float64": "float32",
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("uint32", "uint64"), "int64"),
}
_MAY_OVERFLOW = frozenset(
    "Abs Add CumSum Div Einsum MatMul Mul Neg Pow ReduceProd ReduceSum Sub".split()
)
_NEED_THEIR_DTYPE = ("BitCast", "BitShift", "DequantizeLinear", "QuantizeLinear")


def replace_unsupported(graph: gs.Graph, context: Context) -> None:
    converted = [
        (scope, node)
        for scope in walk.graphs(graph)
        for node in scope.nodes
        if any(map(_supported_dtype, (*node.inputs, *node.outputs))) and _can_convert(node, graph)
    ]
    if not converted:
        return
    counterparts = {id(t): _counterpart(t) for t in walk.tensors(graph) if _supported_dtype(t)}
    remade = {id(tensor) for _, node in converted for tensor in node.outputs}
    remade |= {id(t) for _, node in converted for body in walk.bodies(node) for t in body.inputs}
    for scope in list(walk.graphs(graph)):
        for original in [*scope.inputs, *(t for node in scope.nodes for t in node.outputs)]:
            if id(original) in counterparts and id(original) not in remade:
                _cast_into(scope, original, counterparts[id(original)])
    for scope, node in converted:
        dtype = next(walk.dtype_of(t) for t in (*node.inputs, *node.outputs) if _supported_dtype(t))
        context.changes[f"{dtype} as {_SUPPORTED_DTYPE[str(dtype)]}"] += 1
        _convert(scope, node, counterparts)
    walk.tidy(graph)
    shapes.infer(graph)


def _supported_dtype(tensor: gs.Tensor) -> str | None:
    return _SUPPORTED_DTYPE.get(str(walk.dtype_of(tensor)))


def _can_convert(node: gs.Node, graph: gs.Graph) -> bool:
    slots = schemas.slots(node, graph.opset)
    if slots is None or node.op in _NEED_THEIR_DTYPE or _is_a_legal_cast(node, graph):
        return False
    pairs = zip((*node.inputs, *node.outputs), (*slots[0], *slots[1]), strict=True)
    return all(
        slot.takes(supported) for tensor, slot in pairs if (supported := _supported_dtype(tensor))
    )


def _is_a_legal_cast(node: gs.Node, graph: gs.Graph) -> bool:
    """Return whether this is a cast between an 8-bit integer and a float that TensorRT supports."""
    if node.op != "Cast":
        return False
    source, result = node.inputs[0], node.outputs[0]
    if walk.is_dtype(source, "int8", "uint8") and walk.is_dtype(result, "float32", "float16"):
        producer = walk.producer(source)
        return (
            not _can_convert(producer, graph)
            if producer
            else any(source is t for t in graph.inputs)
        )
    return (
        walk.is_dtype(result, "int8", "uint8")
        and walk.is_dtype(source, "float32", "float16")
        and all(user.op in _NEED_THEIR_DTYPE for user in result.outputs)
    )


def _counterpart(tensor: gs.Tensor) -> gs.Tensor:
    """Return a new tensor like `tensor`, but in a dtype that TensorRT supports.

    For example, a float64 tensor gives a float32 one. A constant's values are converted too.
    """
    dtype = np.dtype(_supported_dtype(tensor))
    if not isinstance(tensor, gs.Constant):
        return gs.Variable(f"{tensor.name}/{dtype}", dtype, tensor.shape)
    values = tensor.values
    if dtype.kind == "f":  # Models often use the largest float64 in place of infinity.
        largest = np.finfo(dtype).max
        values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
    return gs.Constant(f"{tensor.name}/{dtype}", values.astype(dtype))


def _cast_into(scope: gs.Graph, source: gs.Tensor, result: gs.Variable) -> None:
    """Compute `result` by casting `source`, through float32 if either is an 8-bit integer."""
    op = Ops(scope, f"{result.name}/join")
    is_narrow = any(walk.is_dtype(tensor, "int8", "uint8") for tensor in (source, result))
    op.replace(result, op.cast(op.cast(source, np.float32) if is_narrow else source, result.dtype))


def _convert(scope: gs.Graph, node: gs.Node, counterparts: dict[int, gs.Tensor]) -> None:
    """Make a node compute in supported dtypes, by replacing its input and output tensors.

    `counterparts` maps the id of each tensor with an unsupported dtype to its replacement.
    """
    source = walk.dtype_of(node.inputs[0]) if node.inputs else None
    node.inputs = [counterparts.get(id(tensor), tensor) for tensor in node.inputs]
    for name, value in node.attrs.items():
        if isinstance(value, gs.Constant) and _supported_dtype(value):
            node.attrs[name] = _counterpart(value)
        elif name in ("to", "dtype") and (supported := _supported_dtype(node.outputs[0])):
            node.attrs[name] = walk.onnx_dtype(supported)
    for body in walk.bodies(node):
        for original in [tensor for tensor in body.inputs if id(tensor) in counterparts]:
            _cast_into(body, counterparts[id(original)], original)
        body.inputs = [counterparts.get(id(tensor), tensor) for tensor in body.inputs]
        body.outputs = [counterparts.get(id(tensor), tensor) for tensor in body.outputs]
    for index, original in enumerate(node.outputs):
        if (counterpart := counterparts.get(id(original))) is None:
            continue
        node.outputs[index] = counterpart
        dtype: Any = walk.dtype_of(original)
        narrows = node.op == "Cast" and source is not None and not np.can_cast(source, dtype)
        if dtype.itemsize < 8 and (node.op in _MAY_OVERFLOW or narrows):
            node.outputs[index] = exact = gs.Variable(
                f"{counterpart.name}/exact", counterpart.dtype, counterpart.shape
            )
            op = Ops(scope, exact.name)
            op.replace(counterpart, _wrapped(op, exact, dtype))
        _cast_into(scope, counterpart, original)


def _wrapped(op: Ops, exact: gs.Tensor, dtype: Any) -> gs.Tensor:
    """Wrap a value into the range of an integer dtype, as overflow would."""
    lowest, count = int(np.iinfo(dtype).min), 1 << 8 * dtype.itemsize
    if lowest == 0:
        return op.Mod(exact, count)
    return op.Add(op.Mod(op.Sub(exact, lowest), count), lowest)
