"""Removes the identities, round-trip casts and repeats that other rewrites leave behind."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.passes.framework import Context

# Random ops give new values each time, and TensorRT fuses a Q/DQ pair into its one user.
_UNREPEATABLE = ("Bernoulli", "Dropout", "Multinomial", "Random", "Quantize", "Dequantize")


def clean(graph: gs.Graph, context: Context) -> None:
    interface = {id(t) for scope in walk.graphs(graph) for t in (*scope.inputs, *scope.outputs)}
    for scope in walk.graphs(graph):
        local = {id(node) for node in scope.nodes}
        for node in scope.nodes:
            if node.op == "Cast":
                _skip_lossless_cast(node)
            if node.op == "Identity" or _casts_to_own_dtype(node):
                _bypass(node, interface, local)
        _merge_repeats(scope, interface)
    walk.tidy(graph)


def _merge_repeats(scope: gs.Graph, interface: set[int]) -> None:
    """Rewrites each make their own copy of what they share, such as an attention mask."""
    first: dict[object, gs.Node] = {}
    for node in scope.nodes:
        plain = all(isinstance(value, int | float | str | list) for value in node.attrs.values())
        if len(node.outputs) != 1 or not plain or node.domain or node.op.startswith(_UNREPEATABLE):
            continue
        operands = tuple(map(_identity, node.inputs))
        twin = first.setdefault((node.op, repr(sorted(node.attrs.items())), operands), node)
        if twin is not node and id(node.outputs[0]) not in interface:
            redirect(node.outputs[0], twin.outputs[0])


def _identity(tensor: gs.Tensor) -> object:
    values = walk.constant(tensor)
    if values is None or values.size > 16:
        return tensor.name
    return values.dtype, values.shape, values.tobytes()


def _casts_to_own_dtype(node: gs.Node) -> bool:
    dtype = walk.dtype_of(node.inputs[0]) if node.op == "Cast" else None
    return dtype is not None and walk.onnx_dtype(dtype) == node.attrs["to"]


def _skip_lossless_cast(node: gs.Node) -> None:
    """Cast(Cast(x)) is Cast(x) when the inner one only widens."""
    if inner := walk.producer(node.inputs[0], "Cast"):
        narrow, wide = walk.dtype_of(inner.inputs[0]), walk.dtype_of(node.inputs[0])
        if narrow is None or wide is None or ("float" in narrow.name) != ("float" in wide.name):
            return
        if np.can_cast(narrow, wide, "safe"):
            node.inputs[0] = inner.inputs[0]


def _bypass(node: gs.Node, interface: set[int], local: set[int]) -> None:
    source, result = node.inputs[0], node.outputs[0]
    if id(result) not in interface:
        redirect(result, source)
    elif id(source) not in interface and (maker := walk.producer(source)) and id(maker) in local:
        # The output's name must stay, so the node before takes it over.
        walk.detach(node)
        walk.replace_output(source, result)
        redirect(source, result)


def redirect(old: gs.Tensor, new: gs.Tensor) -> None:
    for user in list(old.outputs):
        for index, tensor in enumerate(user.inputs):
            if tensor is old:
                user.inputs[index] = new
