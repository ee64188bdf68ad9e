"""Fuses softmax(Q K^T * scale + mask) V, however it was exported, into one `Attention` node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context, Decline, Replacement, rewriting, rule, upgrade_opset
from trtbuild.targets.table import HALF

_OPSET = 23
_HEAD_SIZES = range(16, 257, 8)
_WINDOWS = range(16, 65)  # key lengths at which masked attention is faster unfused
_VIEWS = ("Cast", "Div", "Expand", "Identity", "Mul", "Reshape", "Transpose", "Unsqueeze")
_KEEP_FINITE = """Add Cast Concat Expand Gather Identity Mul Neg Reshape Resize Slice Squeeze Sub
    Tile Transpose Unsqueeze Where""".split()


@dataclass(frozen=True)
class _Match:
    query: gs.Tensor
    key_transposed: gs.Tensor
    value: gs.Tensor
    scale: float
    masking: gs.Node | None
    """The Add or Where node that applies the mask to the scores, if there is one."""
    scores: gs.Tensor
    zeroes_masked_rows: bool
    """True if a fully masked query gives zeros instead of NaN, as it does in torch."""


def fuse(graph: gs.Graph, context: Context) -> None:
    fusable = [node for node in walk.nodes(graph) if _is_fusable(node, context)]
    if fusable and upgrade_opset(graph, context, _OPSET):
        rewriting(fused_attention)(graph, context)


def normalize(graph: gs.Graph, context: Context) -> None:
    """Rewrite fusable fp16 attention as MatMul, Softmax, MatMul, which TensorRT fuses itself.

    This is the more accurate alternative to `fuse`, because the `wide_sums` pass can make those
    matmuls accumulate in fp32. An `Attention` node always accumulates in fp16, and wrapping it in
    casts crashes the builder.
    """
    fuse(graph, context)
    rewriting(attention_as_matmuls)(graph, context)


@rule("Attention")
def attention_as_matmuls(node: gs.Node, op: Ops, context: Context) -> Replacement:
    return as_matmuls(node, op) if walk.is_dtype(node.inputs[0], np.float16) else None


def as_matmuls(attention: gs.Node, op: Ops) -> gs.Tensor:
    """Compute an `Attention` node as MatMul, Softmax, MatMul, and return the result.

    The node must have 4-D inputs, an explicit `scale` and at most an additive mask, as `fuse`
    writes it.
    """
    query, key, value, *mask = attention.inputs
    scaled = op.Mul(query, attention.attrs["scale"])
    scores = op.MatMul(scaled, op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(op.Add(scores, *mask) if mask else scores, axis=-1), value)


@rule("MatMul")
def fused_attention(node: gs.Node, op: Ops, context: Context) -> Replacement:
    is_in_body = op.graph is not context.sizes.graph
    if is_in_body and not context.target.has("attention_in_bodies"):
        return None
    if (match := _match(node)) is None:
        return None
    mask = _mask(op, match)
    key = _untransposed(op, match.key_transposed)
    for operand in (match.query, key, match.value):
        _make_head_count_static(op, operand, context)
    masks = [] if mask is None else [_for_each_query(op, mask, match.query, key)]
    result = op.Attention(_query(op, match, mask), key, match.value, *masks, scale=match.scale)
    if mask is None or not match.zeroes_masked_rows or not _may_mask_every_key(mask):
        return result
    sees_a_key = op.Greater(op.ReduceMax(mask, [-1]), -np.inf)
    return op.Where(sees_a_key, result, 0.0)


def _is_fusable(node: gs.Node, context: Context) -> bool:
    try:
        return node.op == "MatMul" and _match(node) is not None
    except Decline as reason:
        context.decline(node, str(reason))
        return False


def _match(node: gs.Node) -> _Match | None:
    weights, value = node.inputs
    guard = nan_guard(weights)
    softmax = walk.producer(guard.inputs[2] if guard else weights, "Softmax")
    if softmax is None or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    for masking, scores in _maskings(softmax.inputs[0]):
        unscaled, scale = _unscaled(scores)
        if product := walk.producer(unscaled, "MatMul"):
            (query, query_scale), (key, key_scale) = map(_unscaled, product.inputs)
            if len(softmax.outputs[0].outputs) > (2 if guard else 1) or len(weights.outputs) > 1:
                raise Decline("other nodes also read the attention weights")
            _require_kernel(query, key, value, weights)
            if any(len(_score_matmuls(operand)) > 1 for operand in (query, key)):
                raise Decline("fusing an attention that shares its query or key crashes TensorRT")
            if query.shape[2] == 1 and _is_one_picked_token(query):
                raise Decline("TensorRT has no fused kernel for a query that is only a class token")
            if masking and not guard and key.shape[3] in _WINDOWS:
                raise Decline("masked attention over a small window of keys is faster unfused")
            scale *= query_scale * key_scale
            return _Match(query, key, value, scale, masking, scores, guard is not None)
    return None


def _require_kernel(query: gs.Tensor, key: gs.Tensor, value: gs.Tensor, weights: gs.Tensor) -> None:
    if not walk.is_dtype(query, *HALF):
        raise Decline("fused attention needs fp16 or bf16, but the query has another dtype")
    if any(len(tensor.shape or ()) != 4 for tensor in (query, key, value, weights)):
        raise Decline("fused attention needs [batch, heads, length, size] operands")
    if query.shape[3] not in _HEAD_SIZES or value.shape[3] != query.shape[3]:
        raise Decline(
            "fused attention needs Q, K and V to have the same head size, "
            "which must be a multiple of 8 from 16 to 256"
        )
    for axis in (0, 1):
        sizes = [tensor.shape[axis] for tensor in (query, key, value, weights)]
        if 1 in sizes and len(set(sizes)) > 1:
            raise Decline("the query, key or value is broadcast over the batch or the heads")
    if query.shape[1] == 1:
        raise Decline(
            "the attention has a single head, for which TensorRT's fused kernels "
            "support neither a mask nor batch size 1"
        )


def _is_one_picked_token(query: gs.Tensor) -> bool:
    """Return whether the query is projected from a slice of the tokens, such as a class token."""
    while producer := walk.producer(query, *_VIEWS, "Add"):
        query = next(
            (each for each in producer.inputs if walk.constant(each) is None), producer.inputs[0]
        )
    projection = walk.producer(query, "MatMul")
    return bool(projection and walk.producer(projection.inputs[0], "Slice"))


def _score_matmuls(operand: gs.Tensor) -> set[int]:
    """Return the ids of all the Q K^T matmuls that use this query or key tensor.

    A reshaped, transposed or scaled copy of the tensor counts as the same tensor.
    """
    while (producer := walk.producer(operand, *_VIEWS)) and _is_a_view(
        producer, producer.inputs[0]
    ):
        operand = producer.inputs[0]
    found, pending = set(), [operand]
    while pending:
        for user in (tensor := pending.pop()).outputs:
            if user.op == "MatMul" and _reaches_softmax(user.outputs[0]):
                found.add(id(user))
            elif user.op in _VIEWS and _is_a_view(user, tensor):
                pending += user.outputs
    return found


def _is_a_view(node: gs.Node, tensor: gs.Tensor) -> bool:
    is_scaling = node.op in ("Mul", "Div")
    return node.inputs[0] is tensor and (not is_scaling or walk.scalar(node.inputs[1]) is not None)


def _reaches_softmax(scores: gs.Tensor, steps: int = 3) -> bool:
    return steps > 0 and any(
        user.op == "Softmax"
        or (
            user.op in ("Add", "Div", "Mul", "Where")
            and _reaches_softmax(user.outputs[0], steps - 1)
        )
        for user in scores.outputs
    )


def _make_head_count_static(op: Ops, operand: gs.Tensor, context: Context) -> None:
    """Write the number of attention heads in place of -1 in the Reshapes that make `operand`.

    TensorRT cannot always infer that size when the sequence length is dynamic. Rotary embeddings or
    a normalization may lie between such a Reshape and the attention.
    """
    length = operand.shape[2] if operand.shape else None
    if isinstance(length, int) or any(length in spec.shape for spec in context.inputs):
        return
    in_scope = {id(tensor) for node in op.graph.nodes for tensor in node.outputs}

    def is_outside(tensor: gs.Tensor) -> bool:
        has_heads = len(tensor.shape or ()) >= 4 and not walk.producer(tensor, "Conv", "MatMul")
        return not has_heads or id(tensor) not in in_scope

    for tensor in list(walk.upstream([operand], stop=is_outside)):
        if not is_outside(tensor) and (reshape := walk.producer(tensor, "Reshape")):
            _write_known_sizes(op, reshape)


def _write_known_sizes(op: Ops, reshape: gs.Node) -> None:
    shape, sizes = reshape.outputs[0].shape, walk.producer(reshape.inputs[1], "Concat")
    if not sizes or len(sizes.inputs) != len(shape):
        return
    parts = [
        size if isinstance(size, int) and walk.scalar(part) == -1 else part
        for part, size in zip(sizes.inputs, shape, strict=True)
    ]
    if any(isinstance(part, int) for part in parts):
        reshape.inputs[1] = op.shape(*parts)


def nan_guard(weights: gs.Tensor) -> gs.Node | None:
    """Return the Where node if `weights` is Where(IsNaN(x), 0, x)."""
    where = walk.producer(weights, "Where")
    test = where and walk.producer(where.inputs[0], "IsNaN")
    if where and test and test.inputs[0] is where.inputs[2] and walk.scalar(where.inputs[1]) == 0:
        return where
    return None


def _maskings(masked: gs.Tensor) -> list[tuple[gs.Node | None, gs.Tensor]]:
    """List the ways to read a Softmax's input as attention scores with a mask applied.

    Each is a pair of the Add or Where that applies the mask (or None), and the unmasked scores.
    """
    if add := walk.producer(masked, "Add"):
        return [(add, operand) for operand in add.inputs]
    if where := walk.producer(masked, "Where"):
        _, first, second = where.inputs
        return [(where, a) for a, b in ((first, second), (second, first)) if _is_mask_value(b)]
    return [(None, masked)]


def _is_mask_value(mask_value: gs.Tensor) -> bool:
    return (value := walk.scalar(mask_value)) is not None and value <= -1e4


def _unscaled(tensor: gs.Tensor) -> tuple[gs.Tensor, float]:
    """Split a tensor computed as `x * c` or `x / c` into `x` and its overall scale factor.

    Only positive constant scalars are stripped. Any other tensor gives `(tensor, 1.0)`.
    """
    if node := walk.producer(tensor, "Mul", "Div"):
        for index in (1, 0) if node.op == "Mul" else (1,):
            if (factor := walk.scalar(node.inputs[index])) is not None and factor > 0:
                inner, scale = _unscaled(node.inputs[1 - index])
                return inner, scale * (factor if node.op == "Mul" else 1 / factor)
    return tensor, 1.0


def _untransposed(op: Ops, transposed: gs.Tensor) -> gs.Tensor:
    if node := walk.producer(transposed, "Transpose"):
        first, second, third, fourth = node.attrs.get("perm", [3, 2, 1, 0])
        order = [first, second, fourth, third]
        return (
            node.inputs[0] if order == sorted(order) else op.Transpose(node.inputs[0], perm=order)
        )
    # torch's exporter merges batch and heads, transposes the last two axes, and splits them again.
    outer = walk.producer(transposed, "Reshape")
    swap = outer and walk.producer(outer.inputs[0], "Transpose")
    inner = (
        swap and swap.attrs.get("perm") == [0, 2, 1] and walk.producer(swap.inputs[0], "Reshape")
    )
    if inner and len(shape := list(inner.inputs[0].shape or ())) == 4 and None not in shape:
        flat = list(inner.outputs[0].shape or [None] * 3)
        if flat[1:] == shape[2:] and list(transposed.shape) == [*shape[:2], shape[3], shape[2]]:
            return inner.inputs[0]
    return op.Transpose(transposed, perm=[0, 1, 3, 2])


def _mask(op: Ops, match: _Match) -> gs.Tensor | None:
    """Return the attention mask as an additive bias, or None if it is absent or all zeros.

    TensorRT is faster with an additive bias than with a bool mask.
    """
    if match.masking is None:
        return None
    *_, first, second = match.masking.inputs
    bias = second if first is match.scores else first
    if match.masking.op == "Where":
        zero = np.zeros((), walk.dtype_of(match.query))
        choices = (zero, bias) if first is match.scores else (bias, zero)
        bias = op.Where(match.masking.inputs[0], *choices)
    return None if _uniform(bias) == 0 else bias


def _query(op: Ops, match: _Match, bias: gs.Tensor | None) -> gs.Tensor:
    """Return the attention query, with zeros in the rows for which every key is masked.

    A Where that fills in a finite mask value gives such a row uniform attention weights. The
    additive bias that replaces the Where gives the same weights only if the query is zero.
    """
    if bias is None or match.masking is None or match.masking.op != "Where":
        return match.query
    condition, *sides = match.masking.inputs
    mask_value = walk.scalar(sides[1] if sides[0] is match.scores else sides[0])
    known = walk.constant(condition)
    always_sees_a_key = (
        known is not None and known.ndim and (known == (sides[0] is match.scores)).any(-1).all()
    )
    if always_sees_a_key or mask_value == -np.inf or condition.shape == []:
        return match.query
    sees_a_key = op.Greater(op.ReduceMax(bias, [-1]), -1.0)
    return op.Mul(match.query, op.cast(sees_a_key, walk.dtype_of(match.query)))


def _uniform(tensor: gs.Tensor) -> Any:
    """Return the value that all elements of a tensor provably have, or None if there is none.

    This detects the no-op attention mask that transformers builds for a model without masking.
    """
    if (values := walk.constant(tensor)) is not None:
        return values.flat[0] if values.size and (values == values.flat[0]).all() else None
    if node := walk.producer(tensor, "Expand", "Reshape", "Unsqueeze"):
        return _uniform(node.inputs[0])
    if node := walk.producer(tensor, "Where"):
        chosen = _uniform(node.inputs[0])
        return None if chosen is None else _uniform(node.inputs[1 if chosen else 2])
    if (node := walk.producer(tensor, "GreaterOrEqual")) and walk.scalar(node.inputs[1]) == 0:
        spread = walk.producer(node.inputs[0], "Unsqueeze")
        count = spread and walk.producer(spread.inputs[0], "Range")
        if count and [walk.scalar(count.inputs[i]) for i in (0, 2)] == [0, 1]:
            return True
    return None


def _may_mask_every_key(bias: gs.Tensor) -> bool:
    """Return whether a bias may hold -inf, and so may mask every key of a query."""

    def is_source(tensor: gs.Tensor) -> bool:
        return not walk.is_float(tensor) or not walk.producer(tensor, *_KEEP_FINITE)

    sources = filter(is_source, walk.upstream([bias], stop=is_source))
    constants = (walk.constant(tensor) for tensor in sources if walk.is_float(tensor))
    return any(values is None or not np.isfinite(values).all() for values in constants)


def _for_each_query(op: Ops, mask: gs.Tensor, query: gs.Tensor, key: gs.Tensor) -> gs.Tensor:
    """Expand an attention mask to the full shape [..., queries, keys].

    ONNX's `Attention` would pad a mask that is too short, rather than broadcast it.
    """
    wanted = [query.shape[2], key.shape[2]]
    if None not in wanted and list(mask.shape or ())[-2:] == wanted:
        return mask
    return op.Expand(mask, op.shape(1, 1, op.size(query, 2), op.size(key, 2)))
