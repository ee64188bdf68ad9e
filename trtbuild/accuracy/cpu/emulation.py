"""Emulates on a CPU how a GPU computes in low precision.

onnxruntime runs fp16 ops in fp32 and keeps the fp32 results, which hides overflow. Here every op
runs in fp32 and each result is rounded to the dtype that the graph declares for it. Q/DQ pairs
round and saturate as written, and the matmuls and convolutions between them accumulate in fp32.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.accumulation import with_fp16_sums
from trtbuild.accuracy.cpu.fixed_random import with_fixed_noise
from trtbuild.accuracy.cpu.plugins import with_stand_ins
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.cpu.tf32_operands import with_tf32_operands
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops
from trtbuild.graph.projections import with_plain_matmuls
from trtbuild.graph.sizes import shapes
from trtbuild.targets.table import HALF

_FP8 = "float8_e4m3fn"
_EXACT_OPS = frozenset(
    """Abs Concat DequantizeLinear Expand Flatten Gather GatherElements GatherND Identity Max
    MaxPool Min Neg Pad Relu Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where""".split()
)


def emulated(graph: gs.Graph) -> gs.Graph:
    """Return an fp32 graph that mimics `graph` by rounding each tensor to its declared dtype.

    Random ops are replaced by fixed noise, and TensorRT plugins by CPU stand-ins.
    """
    graph = with_fixed_noise(with_stand_ins(with_plain_matmuls(graph)))
    if not any(walk.is_dtype(tensor, *HALF, _FP8) for tensor in walk.tensors(graph)):
        return graph
    graph = skeleton.copy(graph)
    shapes.infer(graph)
    narrow = {t.name: walk.dtype_of(t) for t in walk.tensors(graph) if walk.is_dtype(t, *HALF)}
    for tensor in walk.tensors(graph):
        if tensor.name in narrow:
            _widen(tensor)
    for scope in list(walk.graphs(graph)):
        for node in list(scope.nodes):
            _widen_attributes(node)
            if _is_a_widened_weight(node, scope) and node.outputs[0].name not in narrow:
                node.outputs.pop().to_constant(node.inputs[0].values)
            elif node.op == "DequantizeLinear":
                _fold_weight(node)
            elif node.op == "QuantizeLinear" and walk.is_dtype(node.outputs[0], _FP8):
                _divide_first(node, Ops(scope, f"{node.name}/divide"))
            for index, result in enumerate(node.outputs):
                if result.name in narrow and node.op not in _EXACT_OPS:
                    op = Ops(scope, f"{result.name}/round")
                    node.outputs[index] = wide = gs.Variable(f"{result.name}/wide", np.float32)
                    op.replace(result, op.cast(op.cast(wide, narrow[result.name]), np.float32))
    for tensor in [tensor for tensor in graph.inputs if tensor.name in narrow]:
        _round_input(graph, tensor, narrow[tensor.name])
    walk.tidy(graph)
    return graph


def emulated_plan(graph: gs.Graph, *, tf32: bool = False) -> gs.Graph:
    """Return `emulated(graph)` plus the estimated errors of fp16 sums and, if asked, of TF32.

    This predicts how accurate the built plan will be. It does not reproduce the plan's exact
    values, so it must never serve as a reference.
    """
    graph = with_plain_matmuls(graph)
    return emulated(with_fp16_sums(with_tf32_operands(graph) if tf32 else graph))


def session_for_tensors(graph: gs.Graph, names: Iterable[str]) -> Session:
    """Return a session of the emulated graph whose only outputs are the named tensors."""
    graph = skeleton.copy(graph)
    tensors = {tensor.name: tensor for tensor in walk.tensors(graph)}
    graph.outputs = [tensors[name] for name in dict.fromkeys(names)]
    walk.tidy(graph)
    return Session(emulated(graph))


def _is_a_widened_weight(node: gs.Node, scope: gs.Graph) -> bool:
    """Return whether a node is a no-op Cast of an fp32 weight, which makes onnxruntime copy it."""
    if node.op != "Cast" or not isinstance(node.inputs[0], gs.Constant):
        return False
    is_inner = not any(node.outputs[0] is each for each in scope.outputs)
    return is_inner and all(walk.is_dtype(t, np.float32) for t in (*node.inputs, *node.outputs))


def _fold_weight(node: gs.Node) -> None:
    """Dequantize a constant weight once, as onnxruntime would do it again at every run."""
    values, scale = map(walk.constant, node.inputs[:2])
    zero = walk.optional(node, 2)
    is_symmetric = zero is None or (isinstance(zero, gs.Constant) and not zero.values.any())
    if values is None or scale is None or not is_symmetric:
        return
    weight, axis = values.astype(np.float32, "C"), node.attrs.get("axis", 1)
    if block := node.attrs.get("block_size"):
        weight *= scale.take(np.arange(weight.shape[axis]) // block, axis)
    else:
        shape = [1] * values.ndim
        if scale.size > 1:
            shape[axis] = -1
        weight *= scale.reshape(shape)
    node.outputs.pop().to_constant(weight)


def _divide_first(node: gs.Node, op: Ops) -> None:
    """Move an fp8 QuantizeLinear's scaling into a Div, to work around an onnxruntime bug.

    onnxruntime drops a Relu that directly precedes the node, as if fp8 were unsigned.
    """
    if walk.scalar(node.inputs[1]) is not None:
        node.inputs = [op.Div(*node.inputs[:2]), op.constant(1, np.float32), *node.inputs[2:]]


def _round_input(graph: gs.Graph, tensor: gs.Variable, dtype: object) -> None:
    fed = gs.Variable(tensor.name, np.float32, tensor.shape)
    graph.inputs = [fed if each is tensor else each for each in graph.inputs]
    tensor.name += "/rounded"
    op = Ops(graph, tensor.name)
    op.replace(tensor, op.cast(op.cast(fed, dtype), np.float32))


def _widen(tensor: gs.Tensor) -> None:
    if isinstance(tensor, gs.Constant):
        tensor.values = tensor.values.astype(np.float32, "C")
    else:
        tensor.dtype = np.dtype(np.float32)


def _widen_attributes(node: gs.Node) -> None:
    narrow_codes = [walk.onnx_dtype(dtype) for dtype in HALF]
    for name, value in node.attrs.items():
        if isinstance(value, gs.Constant) and walk.is_dtype(value, *HALF):
            _widen(value)
        elif name in ("to", "dtype", "output_dtype", "softmax_precision") and value in narrow_codes:
            node.attrs[name] = walk.onnx_dtype(np.float32)
