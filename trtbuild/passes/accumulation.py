"""Makes 16-bit and 8-bit matmuls accumulate in fp32, as torch's do."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context

_FEWEST_TERMS = 128
"""The smallest inner size at which a matmul accumulates in fp32.

A shorter fp16 sum has at most twice the error of one rounding, which is not worth the casts.
"""


def widen_sums(graph: gs.Graph, context: Context) -> None:
    """Make fp16 matmuls accumulate in fp32 if they have a large constant weight.

    In a model with a KV cache, all fp16 matmuls are changed: each generated token depends on the
    earlier ones, so rounding errors add up.
    """
    _widen(graph, context, _is_a_matmul if context.has_kv_cache else _has_a_long_weight)


def widen_all_sums(graph: gs.Graph, context: Context) -> None:
    """Make every fp16 matmul accumulate in fp32, including the two matmuls inside attention."""
    _widen(graph, context, _is_a_matmul)


def _widen(graph: gs.Graph, context: Context, is_chosen: Callable[[gs.Node], bool]) -> None:
    """Make the chosen fp16 matmuls accumulate in fp32, by putting casts around them.

    TensorRT accumulates fp16 matmuls in fp16 unless it finds such casts, which it fuses into the
    kernel: the operands stay in fp16 and on the tensor cores. It does not fuse casts around a Gemm
    or a Conv, which would then run entirely in fp32. So a Gemm becomes a MatMul first, and a Conv
    is left alone.
    """
    for node in list(filter(is_chosen, graph.nodes)):
        op = Ops(graph, f"{node.name}/wide")
        if node.op == "Gemm":
            _gemm_as_matmul(node, op)
        node.inputs = [op.Cast(each, to=TensorProto.FLOAT) for each in node.inputs]
        narrow_result(node, op)
        context.changes["sums in fp32"] += 1
    _refresh(graph, context)


def widen_scales(graph: gs.Graph, context: Context) -> None:
    """Give the Q/DQ nodes of each int8 or fp8 matmul fp32 scales, and cast its result to fp16.

    TensorRT-RTX may store the accumulated 8-bit products in the dtype of the scales before it
    applies the scales. With fp16 scales, that unscaled sum overflows.
    """
    widened: dict[str, gs.Tensor] = {}
    for node in list(graph.nodes):
        is_matmul = node.op in ("MatMul", "Gemm") and walk.is_dtype(node.outputs[0], np.float16)
        if not is_matmul or not all(walk.producer(t, "DequantizeLinear") for t in node.inputs[:2]):
            continue
        op = Ops(graph, f"{node.name}/wide")
        for tensor in node.inputs:
            if tensor.name not in widened:
                widened[tensor.name] = _dequantized_in_fp32(tensor, op)
        node.inputs = [widened[tensor.name] for tensor in node.inputs]
        narrow_result(node, op)
        context.changes["scales in fp32"] += 1
    _refresh(graph, context)


def narrow_result(node: gs.Node, op: Ops, index: int = 0) -> None:
    """Declare a node's 16-bit output as fp32, and add a Cast back to the original dtype.

    The caller must already have converted the node's inputs to fp32.
    """
    result = node.outputs[index]
    wide = node.outputs[index] = gs.Variable(f"{result.name}/fp32", np.float32, result.shape)
    op.replace(result, op.cast(wide, walk.dtype_of(result)))


def _is_a_matmul(node: gs.Node) -> bool:
    """Return whether a node is an fp16 matmul that can be wrapped in casts to fp32.

    A quantized matmul cannot, because its DequantizeLinear nodes must feed it directly.
    """
    if node.op not in ("MatMul", "Gemm", "Einsum") or len(node.inputs) < 2:
        return False
    is_fp16 = all(walk.is_dtype(each, np.float16) for each in node.inputs)
    if not is_fp16 or any(walk.producer(each, "DequantizeLinear") for each in node.inputs):
        return False
    is_scaled = node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) != 1
    has_a_weight = isinstance(node.inputs[1], gs.Constant)
    return node.op == "MatMul" or (has_a_weight and not is_scaled and not node.attrs.get("transA"))


def _has_a_long_weight(node: gs.Node) -> bool:
    weight = walk.constant(node.inputs[1]) if _is_a_matmul(node) else None
    if weight is None or weight.ndim < 2 or node.op == "Einsum":
        return False
    return bool(weight.shape[-1 if node.attrs.get("transB") else -2] >= _FEWEST_TERMS)


def _gemm_as_matmul(node: gs.Node, op: Ops) -> None:
    data, weight, bias = node.inputs[0], node.inputs[1], walk.optional(node, 2)
    if node.attrs.get("transB"):
        weight = _transposed(weight, op)
    node.op, node.attrs, node.inputs = "MatMul", {}, [data, weight]
    if bias is not None:
        result = node.outputs[0]
        node.outputs[0] = gs.Variable(f"{result.name}/unbiased", np.float16, result.shape)
        op.replace(result, op.Add(node.outputs[0], bias))


def _transposed(weight: gs.Constant, op: Ops) -> gs.Constant:
    """Return a weight's transpose. A weight with one reader is changed in place, to save memory.

    A graphsurgeon tensor is in a reference cycle, so a replaced one would keep its array alive
    until the garbage collector runs.
    """
    values = np.ascontiguousarray(weight.values.T)
    if len(weight.outputs) > 1 or any(weight is each for each in op.graph.outputs):
        return op.constant(values)
    weight.values = values
    return weight


def _dequantized_in_fp32(tensor: gs.Tensor, op: Ops) -> gs.Tensor:
    """Return a tensor in fp32. If it comes from DQ or Q/DQ, copy those nodes with fp32 scales."""
    node = walk.producer(tensor, "QuantizeLinear", "DequantizeLinear")
    if node is None:
        return op.cast(tensor, np.float32) if walk.is_dtype(tensor, np.float16) else tensor
    source, scale, *zero_point = node.inputs
    operands = _dequantized_in_fp32(source, op), op.cast(scale, np.float32), *zero_point
    # These attributes would bring the old dtype back.
    dropped = ("precision",) if node.op == "QuantizeLinear" else ("output_dtype",)
    return op.node(node.op, *operands, **node.attrs | dict.fromkeys(dropped))


def _refresh(graph: gs.Graph, context: Context) -> None:
    if context.changes:
        walk.tidy(graph)
        shapes.infer(graph)
