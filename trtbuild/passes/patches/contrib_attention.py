"""Replaces onnxruntime's attention and rotary embedding contrib ops with standard ONNX ops."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline, Replacement
from trtbuild.passes.patches.contrib_ops import contributed, summed


@contributed("Attention")
def attention_with_its_projections(node: gs.Node, op: Formula, context: Context) -> Replacement:
    x, weights, bias, mask, past, scores_bias = (walk.optional(node, i) for i in range(6))
    if past is not None or any(t.name for t in node.outputs[1:]):
        raise Decline("the Attention node uses a KV cache")
    if node.attrs.get("do_rotary"):
        raise Decline("the Attention node uses built-in rotary embeddings")
    widths = node.attrs.get("qkv_hidden_sizes") or [node.inputs[1].shape[1] // 3] * 3
    products = (op.MatMul(x, each) for each in _cut(op, weights, widths))
    heads = (
        _heads(op, node, summed(op, product, offset), width)
        for product, offset, width in zip(products, _cut(op, bias, widths), widths, strict=True)
    )
    return [_attend(op, node, [*heads], mask, scores_bias), None][: len(node.outputs)]


@contributed("MultiHeadAttention")
def multi_head_attention(node: gs.Node, op: Formula, context: Context) -> Replacement:
    given = [walk.optional(node, index) for index in range(8)]
    if any(each is None for each in given[:3]):
        raise Decline("Q, K and V are packed into one tensor")
    if len(node.inputs) > 8:
        raise Decline("the KV cache is a shared buffer")
    if len(node.outputs) > 3:
        raise Decline("the MultiHeadAttention also outputs its attention scores")
    sizes = [context.shape(each) for each in given[:3]]
    widths = [shape[2] if len(shape) == 3 else shape[1] * shape[3] for shape in sizes]
    if not walk.is_static(widths):
        raise Decline("the hidden size of Q, K or V is not static")
    heads = [
        _heads(op, node, summed(op, each, offset), width) if len(shape) == 3 else each
        for each, offset, width, shape in zip(
            given, _cut(op, given[3], widths), widths, sizes, strict=False
        )
    ]
    if given[6] is not None:
        heads[1:] = [op.Concat(*pair, axis=2) for pair in zip(given[6:], heads[1:], strict=True)]
    return [_attend(op, node, heads, *given[4:6]), *heads[1:]][: len(node.outputs)]


@contributed("RotaryEmbedding")
def rotary_embedding(node: gs.Node, op: Formula, context: Context) -> Replacement:
    x, positions, *tables = node.inputs
    shape, half = context.shape(x), context.shape(tables[0])[1]
    size = shape[3] if len(shape) == 4 else 2 * half
    if len(shape) == 3 and (count := node.attrs.get("num_heads")):
        size = shape[2] // count
    heads = x if len(shape) == 4 else op.moveaxis(op.Reshape(x, [0, 0, -1, size]), 2, 1)
    if context.rank(positions) == 1:  # A 1-D input holds only the first token's position.
        positions = op.Unsqueeze(op.Add(positions, op.arange(op.size(heads, 2))), [0])
    half = node.attrs.get("rotary_embedding_dim", 0) // 2 or half
    places, is_interleaved = np.arange(2 * half), node.attrs.get("interleaved")
    partners = places ^ 1 if is_interleaved else np.roll(places, half)
    angles = places // 2 if is_interleaved else places % half
    cos, sin = (
        op.Gather(op.Gather(each, op.Unsqueeze(positions, [1])), angles, axis=3) for each in tables
    )
    sin = op.Mul(sin, op.like(sin, np.where(partners > places, -1, 1)))
    turned = op.Add(
        op.Mul(op.slice(heads, 3, 0, 2 * half), cos),
        op.Mul(op.Gather(heads, partners, axis=3), sin),
    )
    if 2 * half < size:
        turned = op.Concat(turned, op.slice(heads, 3, 2 * half), axis=3)
    return turned if len(shape) == 4 else op.Reshape(op.moveaxis(turned, 1, 2), [0, 0, -1])


def _cut(op: Formula, tensor: gs.Tensor | None, widths: list[int]) -> list[Any]:
    ends = np.cumsum(widths).tolist()
    return [
        None if tensor is None else op.slice(tensor, -1, end - width, end)
        for end, width in zip(ends, widths, strict=True)
    ]


def _heads(op: Formula, node: gs.Node, packed: gs.Tensor, width: int) -> gs.Tensor:
    count = node.attrs["num_heads"]
    return op.Transpose(op.Reshape(packed, [0, 0, count, width // count]), perm=[0, 2, 1, 3])


def _attend(
    op: Formula,
    node: gs.Node,
    heads: list[gs.Tensor],
    mask: gs.Tensor | None,
    bias: gs.Tensor | None,
) -> gs.Tensor:
    query, key, value = heads
    scale = node.attrs.get("scale") or query.shape[3] ** -0.5
    scores = op.MatMul(op.Mul(query, scale), op.Transpose(key, perm=[0, 1, 3, 2]))
    keys, zero, biases = op.arange(op.size(key, 2)), op.like(query, 0), [bias]
    if mask is not None:
        lowest = float(np.finfo(zero.values.dtype).min)
        fill = op.like(query, max(node.attrs.get("mask_filter_value", -1e4), lowest))
        biases.append(op.Where(_visible(op, mask, keys), zero, fill))
    if node.attrs.get("unidirectional"):
        count = op.size(query, 2)
        places = op.Add(op.arange(count), op.Sub(op.size(key, 2), count))
        is_earlier = op.LessOrEqual(keys, op.Unsqueeze(places, [1]))
        biases.append(op.Where(is_earlier, zero, op.like(query, -np.inf)))
    if any(each is not None for each in biases):
        scores = op.Add(scores, summed(op, *biases))
    result = op.MatMul(op.Softmax(scores, axis=-1), value)
    return op.Reshape(op.Transpose(result, perm=[0, 2, 1, 3]), [0, 0, -1])


def _visible(op: Formula, mask: gs.Tensor, keys: gs.Tensor) -> gs.Tensor:
    """Convert an onnxruntime attention mask to a bool mask that is true for the visible keys.

    By rank, `mask` holds sequence lengths (1-D), a flag for each key (2-D), or a flag for each
    query and key (3-D). `keys` holds the key positions 0, 1, 2...
    """
    match len(mask.shape or ()):
        case 1:
            return op.Less(keys, op.Unsqueeze(op.cast(mask, np.int64), [1, 2, 3]))
        case 2:
            return op.Unsqueeze(op.Greater(mask, 0), [1, 2])
        case 3:
            return op.Unsqueeze(op.Greater(mask, 0), [1])
    raise Decline(
        f"the attention mask must have 1 to 3 axes, but its shape is {mask.shape or 'unknown'}"
    )


RULES = (attention_with_its_projections, multi_head_attention, rotary_embedding)
