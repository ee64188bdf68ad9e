"""Converts nodes to a 16-bit float type, and inserts casts where they meet fp32 nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import schemas, target_limits, walk
from trtbuild.graph.ops import Ops
from trtbuild.targets.target import Target

# These ops are never lowered: an attribute or a body sets their dtype, or they gain nothing.
# GridSample is here because fp16 coordinates miss by a pixel on large images.
_NEVER = frozenset(
    """Bernoulli CastLike EyeLike GridSample If Loop OneHot RandomNormal RandomNormalLike
    RandomUniform RandomUniformLike Range Scan Shape Size""".split()
)


def lowerable(node: gs.Node, opset: int, dtype: str = "float16") -> list[gs.Tensor]:
    """Return the node's fp32 inputs and outputs that converting it to `dtype` would change."""
    inputs, outputs = _lowerable_indices(node, opset, dtype)
    return [*(node.inputs[i] for i in inputs), *(node.outputs[i] for i in outputs)]


def unfit_for(target: Target, graph: gs.Graph, dtype: str) -> dict[str, str]:
    """Return the nodes that the target computes correctly only in fp32, as {name: reason}."""
    return {
        node.name: target_limits.explain(fault, node.op, target)
        for node in graph.nodes
        for fault in target_limits.faults(node, target, lowerable(node, graph.opset, dtype), dtype)
        if fault.in_fp32
    }


def lower(graph: gs.Graph, dtypes: Mapping[str, str]) -> None:
    """Convert each node to the dtype listed under its name. Graph inputs and outputs keep theirs.

    Each converted result gets a 16-bit twin, which takes over its name. A cast back to fp32 serves
    the nodes that still read fp32, and unused casts are dropped at the end.
    """
    twins: dict[tuple[str, str], gs.Tensor] = {}
    sources: dict[str, gs.Tensor] = {}
    results = {tensor.name for tensor in graph.outputs}
    for node in list(graph.nodes):
        if node.op in ("Shape", "Size"):
            node.inputs[0] = sources.get(node.inputs[0].name, node.inputs[0])
        if (dtype := dtypes.get(node.name, "float32")) == "float32":
            continue
        inputs, outputs = _lowerable_indices(node, graph.opset, dtype)
        for index in inputs:
            wide = node.inputs[index]
            if (wide.name, dtype) not in twins:
                twins[wide.name, dtype] = Ops(graph, f"{wide.name}/{dtype}").cast(wide, dtype)
            node.inputs[index] = twins[wide.name, dtype]
        for index in outputs:
            wide = node.outputs[index]
            narrow = gs.Variable(wide.name, np.dtype(dtype), wide.shape)
            op = Ops(graph, f"{wide.name}/float32")
            if wide.name in results:
                narrow.name += f"/{dtype}"
            else:
                wide.name += "/float32"
            node.outputs[index] = twins[wide.name, dtype] = sources[wide.name] = narrow
            op.replace(wide, op.cast(narrow, np.float32))
        if outputs:
            _retype_attributes(node, dtype)
    walk.tidy(graph)


def _lowerable_indices(node: gs.Node, opset: int, dtype: str) -> tuple[list[int], list[int]]:
    slots = None if node.op in _NEVER else schemas.slots(node, opset)
    if slots is None or any(walk.dtype_of(t) is None for t in node.outputs if t.name):
        return [], []
    inputs, outputs = (
        [
            index
            for index, (tensor, slot) in enumerate(zip(tensors, side, strict=True))
            if walk.is_dtype(tensor, np.float32) and dtype in slot.dtypes
        ]
        for tensors, side in zip((node.inputs, node.outputs), slots, strict=True)
    )
    if node.op == "DequantizeLinear" and node.attrs.get("output_dtype"):
        return [], []
    if node.op == "Resize":  # ONNX allows an fp16 `roi`, but TensorRT needs fp32.
        inputs = [index for index in inputs if index == 0]
    return inputs, outputs


def _retype_attributes(node: gs.Node, dtype: Any) -> None:
    if node.op == "Cast":
        node.attrs["to"] = walk.onnx_dtype(dtype)
    elif node.op == "ConstantOfShape":
        value = node.attrs["value"].values if "value" in node.attrs else np.zeros(1)
        node.attrs["value"] = gs.Constant("value", value.astype(dtype))
