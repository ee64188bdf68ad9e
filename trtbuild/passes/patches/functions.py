"""Replaces the ops that the target rejects or misreads with their ONNX function definitions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from trtbuild.errors import first_line
from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.io.skeleton import Skeleton, node_proto, value_info
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule
from trtbuild.targets.target import Target

# TensorRT supports only some variants of these ops, and the function bodies work just as well.
_ALWAYS_INLINED = ("Attention", "BlackmanWindow", "CastLike", "HammingWindow", "HannWindow")
_PATCHED_ELSEWHERE = ("AffineGrid", "Bernoulli", "DynamicQuantizeLinear", "SequenceMap")
_WITH_A_BODY = {
    f"{schema.domain}.{schema.name}".lstrip(".")
    for schema in onnx.defs.get_all_schemas()
    if schema.all_function_opset_versions  # type: ignore[attr-defined]
    and schema.name not in _PATCHED_ELSEWHERE
}


@rule(*_WITH_A_BODY)
def inlined_function(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if _is_native(node, context.target):
        return None
    if any(walk.dtype_of(tensor) is None for tensor in node.inputs if tensor.name):
        raise Decline("the dtype of an input is unknown")
    if node.op == "CastLike":
        return op.cast(node.inputs[0], walk.dtype_of(node.inputs[1]))
    body = _body(node, op.graph.opset)
    left_out = [gs.Variable.empty()] * (len(body.inputs) - len(node.inputs))
    results = iter(op.paste(body, [*node.inputs, *left_out]))
    return [next(results) if tensor.name else None for tensor in node.outputs]


def _is_native(node: gs.Node, target: Target) -> bool:
    if node.op in _ALWAYS_INLINED or not target.imports(node.op):
        return False
    match node.op:
        case "Celu":
            return walk.is_dtype(node.inputs[0], np.float32)
        case "Gemm":
            return all(tensor.shape is None or len(tensor.shape) == 2 for tensor in node.inputs[:2])
        case "LayerNormalization":
            return len(node.outputs) == 1
        case "MeanVarianceNormalization":
            return "epsilon" not in node.attrs
        case "SpaceToDepth":
            return node.attrs.get("mode", "DCR") == "DCR"
    return True


def _body(node: gs.Node, opset: int) -> gs.Graph:
    """Return the op's ONNX function body, specialized for this node's attributes and dtypes."""
    schema: Any = onnx.defs.get_schema(node.op, opset, node.domain or "")
    call = node_proto(node, {}, [tensor.name for tensor in node.inputs])
    types = [value_info(tensor).type.SerializeToString() for tensor in node.inputs]
    versions = schema.all_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    try:
        if version in schema.function_opset_versions:
            encoded = schema.get_function_with_opset_version(version)
        else:
            encoded = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise Decline(f"ONNX has no function body for this op ({first_line(error)})") from error
    function = onnx.FunctionProto.FromString(encoded)
    if not function.node:
        raise Decline("ONNX has no function body for this variant of the op")
    defaults = {name: each.default_value for name, each in schema.attributes.items()}
    _bind(function.node, defaults | {each.name: each for each in call.attribute})
    used = [name for name, t in zip(function.output, node.outputs, strict=False) if t.name]
    inputs, outputs = (
        list(map(helper.make_empty_tensor_value_info, n)) for n in (function.input, used)
    )
    proto = helper.make_graph(function.node, node.op, inputs, outputs)
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", opset)])
    body = Skeleton(model, {}).to_graph()
    for tensor in walk.tensors(body):
        tensor.name = f"{node.name}/{tensor.name}"
    return body


def _bind(nodes: Sequence[onnx.NodeProto], values: dict[str, onnx.AttributeProto]) -> None:
    """Replace each attribute reference in a function body with the calling node's value."""
    for node in nodes:
        for attribute in list(node.attribute):
            _bind(attribute.g.node, values)
            if attribute.ref_attr_name:
                node.attribute.remove(attribute)
                if (value := values[attribute.ref_attr_name]).type:
                    node.attribute.append(value)
                    node.attribute[-1].name = attribute.name


inline = rewriting(inlined_function)
