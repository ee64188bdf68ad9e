"""Removes the Identity nodes, redundant casts and duplicate nodes that other passes leave."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.passes.framework import Context

# Never merge these: random ops differ on each run, and TensorRT fuses Q/DQ into a single consumer.
_NEVER_MERGED = ("Bernoulli", "Dropout", "Multinomial", "Random", "Quantize", "Dequantize")


def clean(graph: gs.Graph, context: Context) -> None:
    interface = {id(t) for scope in walk.graphs(graph) for t in (*scope.inputs, *scope.outputs)}
    for scope in walk.graphs(graph):
        local = {id(node) for node in scope.nodes}
        for node in scope.nodes:
            if node.op == "Cast":
                _skip_lossless_cast(node)
            if node.op == "Identity" or _is_noop_cast(node):
                _bypass(node, interface, local)
        _merge_duplicates(scope, interface)
    walk.tidy(graph)


def _merge_duplicates(scope: gs.Graph, interface: set[int]) -> None:
    """Merge identical nodes, such as the copies of an attention mask that several rewrites made."""
    first: dict[object, gs.Node] = {}
    for node in scope.nodes:
        plain = all(isinstance(value, int | float | str | list) for value in node.attrs.values())
        if len(node.outputs) != 1 or not plain or node.domain or node.op.startswith(_NEVER_MERGED):
            continue
        if _asks_for_a_wide_sum(node):
            continue
        operands = tuple(map(_identity, node.inputs))
        duplicate = first.setdefault((node.op, repr(sorted(node.attrs.items())), operands), node)
        if duplicate is not node and id(node.outputs[0]) not in interface:
            _redirect(node.outputs[0], duplicate.outputs[0])


def _asks_for_a_wide_sum(node: gs.Node) -> bool:
    """Return whether a node is one of the Casts to fp32 on both operands of an fp16 matmul.

    TensorRT fuses such a Cast only if it has one reader. If Q, K and V shared one, they would be
    multiplied in TF32, which takes three times as long.
    """
    matmuls = (each for each in node.outputs[0].outputs if each.op in ("MatMul", "Einsum"))
    is_widening = node.op == "Cast" and walk.is_dtype(node.inputs[0], np.float16)
    return is_widening and any(all(walk.producer(t, "Cast") for t in m.inputs) for m in matmuls)


def _identity(tensor: gs.Tensor) -> object:
    values = walk.constant(tensor)
    if values is None or values.size > 16:
        return tensor.name
    return values.dtype, values.shape, values.tobytes()


def _is_noop_cast(node: gs.Node) -> bool:
    dtype = walk.dtype_of(node.inputs[0]) if node.op == "Cast" else None
    return dtype is not None and walk.onnx_dtype(dtype) == node.attrs["to"]


def _skip_lossless_cast(node: gs.Node) -> None:
    """Replace Cast(Cast(x)) with Cast(x) if the inner cast loses no information."""
    if inner := walk.producer(node.inputs[0], "Cast"):
        narrow, wide = walk.dtype_of(inner.inputs[0]), walk.dtype_of(node.inputs[0])
        if narrow is None or wide is None or ("float" in narrow.name) != ("float" in wide.name):
            return
        if np.can_cast(narrow, wide, "safe"):
            node.inputs[0] = inner.inputs[0]


def _bypass(node: gs.Node, interface: set[int], local: set[int]) -> None:
    source, result = node.inputs[0], node.outputs[0]
    if id(result) not in interface:
        _redirect(result, source)
    elif (
        id(source) not in interface
        and (producer := walk.producer(source))
        and id(producer) in local
    ):
        # A graph output must keep its name, so the preceding node produces it directly.
        walk.detach(node)
        walk.replace_output(source, result)
        _redirect(source, result)


def _redirect(old: gs.Tensor, new: gs.Tensor) -> None:
    for user in list(old.outputs):
        for index, tensor in enumerate(user.inputs):
            if tensor is old:
                user.inputs[index] = new
