"""Expands an `Attention` node into softmax(Q K^T * scale + mask) V.

TensorRT fails on an `Attention` that has no fused kernel, and calibration needs the intermediate
tensors. The `fuse_attention` pass fuses the nodes again where a kernel exists.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_UNDERSTOOD = {
    "is_causal",
    "kv_num_heads",
    "q_num_heads",
    "qk_matmul_output_mode",
    "scale",
    "softcap",
    "softmax_precision",
}


@rule("Attention")
def expanded_attention(node: gs.Node, op: Ops, context: Context) -> Replacement:
    """Rewrite an `Attention` node as two matmuls and a Softmax.

    A node with a KV cache, a sliding window or extra outputs is left for the `inline_functions`
    pass.
    """
    extras = [tensor for tensor in (*node.inputs[4:], *node.outputs[1:]) if tensor.name]
    if extras or node.attrs.keys() - _UNDERSTOOD or any(t.shape is None for t in node.inputs[:3]):
        return None
    query, key, value = node.inputs[:3]
    mask, is_packed = walk.optional(node, 3), len(query.shape) == 3
    if mask is not None and _is_shorter(mask, key):
        return None
    if is_packed:
        query = _split_heads(op, query, node.attrs["q_num_heads"])
        key, value = (_split_heads(op, x, node.attrs["kv_num_heads"]) for x in (key, value))
    heads, head_size = query.shape[1], query.shape[3]
    if not walk.is_static((heads, head_size, key.shape[1])):
        return None
    if heads != key.shape[1]:
        shared = np.arange(heads) // (heads // key.shape[1])
        key, value = (op.Gather(x, shared, axis=1) for x in (key, value))

    scaled = op.Mul(query, node.attrs.get("scale", head_size**-0.5))
    scores = op.MatMul(scaled, op.Transpose(key, perm=[0, 1, 3, 2]))
    if cap := node.attrs.get("softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    bias = _bias(op, mask, query, key, is_causal=bool(node.attrs.get("is_causal")))
    weights = op.Softmax(scores if bias is None else op.Add(scores, bias), axis=-1)
    if mask is not None:  # A fully masked query must give zeros, not NaN.
        weights = op.Where(op.IsNaN(weights), 0.0, weights)
    result = op.MatMul(weights, value)
    return op.Reshape(op.Transpose(result, perm=[0, 2, 1, 3]), [0, 0, -1]) if is_packed else result


def _is_shorter(mask: gs.Tensor, key: gs.Tensor) -> bool:
    sizes = (mask.shape or [None])[-1], key.shape[-2]
    return walk.is_static(sizes) and sizes[0] < sizes[1]


def _split_heads(op: Ops, packed: gs.Tensor, heads: int) -> gs.Tensor:
    width = packed.shape[2]
    split = op.Reshape(packed, [0, 0, heads, width // heads if isinstance(width, int) else -1])
    return op.Transpose(split, perm=[0, 2, 1, 3])


def _bias(
    op: Ops, mask: gs.Tensor | None, query: gs.Tensor, key: gs.Tensor, *, is_causal: bool
) -> gs.Tensor | None:
    zero, hidden = (np.array(value, walk.dtype_of(query)) for value in (0, -np.inf))
    if mask is not None and walk.is_dtype(mask, bool):
        mask = op.Where(mask, zero, hidden)
    if not is_causal:
        return mask
    rows, columns = (op.Range(0, op.Gather(op.Shape(x), 2), 1) for x in (query, key))
    visible = op.GreaterOrEqual(op.Unsqueeze(rows, [1]), columns)
    return op.Where(visible, zero if mask is None else mask, hidden)


expand = rewriting(expanded_attention)
