"""Prevents three kernel fusions that TensorRT-RTX compiles wrongly.

A reduction may be fused with arithmetic between a tensor and its own first slice. At a fixed shape,
that kernel reads `x` where it should read `x[..., :1]`. A softmax or a sum over a short axis is
unrolled into such slices, so `logits.softmax(-1).max()` is wrong for a model with few classes.

A random op may be fused with an op that broadcasts its result. That kernel writes only as many
elements as there are random numbers.

A Reshape that flattens [batch, sequence] to tokens may be fused into the layers after it, with the
tokens stored sequence first. A TopK among those layers, such as the router of a mixture of experts,
then returns its values in the right order, but its indices in the stored one.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.sizes.size_rules import ELEMENTWISE
from trtbuild.graph.traversal import reachable
from trtbuild.passes.barriers import copied, is_copied
from trtbuild.passes.framework import Context, Replacement, rewriting, rule

_LONGEST_UNROLLED = 5
_SUMS = tuple(f"Reduce{kind}" for kind in "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare".split())
_NORMS = ("LayerNormalization", "LogSoftmax", "Softmax")
_FUSED = ELEMENTWISE | {"Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_ROW_BY_ROW = ELEMENTWISE | {"DequantizeLinear", "Gemm", "MatMul", "QuantizeLinear", *_NORMS}


@rule(*_SUMS, *_NORMS)
def reduction_of_a_copy(node: gs.Node, op: Formula, context: Context) -> Replacement:
    data, *others = node.inputs
    if not walk.is_float(data) or not data.shape or _is_unrolled(node):
        return None
    fused = list(walk.upstream([data], lambda tensor: tensor.inputs[0].op not in _FUSED))
    if not any(_is_combined_with_its_source(each, fused) for each in fused):
        return None
    return op.clone(node, copied(op, data), *others)


@rule("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def copy_of_random_numbers(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if is_copied(node.outputs[0]):
        return None
    (numbers,) = op.clone(node)
    numbers.inputs[0].name = node.name
    return copied(op, numbers)


@rule("Reshape")
def copy_of_routed_tokens(node: gs.Node, op: Formula, context: Context) -> Replacement:
    before, tokens = node.inputs[0].shape or (), node.outputs[0]
    is_flattened = sum(size != 1 for size in before[:-1]) > 1 and _is_a_matrix(tokens)
    if not is_flattened or not walk.is_float(tokens) or not _has_ranked_rows(tokens):
        return None
    return copied(op, op.clone(node)[0])


def _has_ranked_rows(matrix: gs.Tensor) -> bool:
    """Return whether a TopK ranks each row of a matrix, or of one computed from it row by row."""

    def readers(tensor: gs.Tensor) -> list[gs.Node]:
        return [node for node in tensor.outputs if _is_a_matrix(node.outputs[0])]

    found = reachable(
        readers(matrix), lambda node: readers(node.outputs[0]) if node.op in _ROW_BY_ROW else ()
    )
    return any(n.op == "TopK" and n.attrs.get("axis", -1) in (1, -1) for n in found.values())


def _is_a_matrix(tensor: gs.Tensor) -> bool:
    return len(tensor.shape or ()) == 2


def _is_combined_with_its_source(tensor: gs.Tensor, fused: list[gs.Tensor]) -> bool:
    """Return whether `tensor` holds a first slice of another of the `fused` tensors."""
    if (node := walk.producer(tensor, "Slice", *_SUMS, *_NORMS)) is None:
        return False
    if node.op in _NORMS:
        return _is_unrolled(node)
    is_first = node.op == "Slice" and not any(walk.integers(node.inputs[1]) or [1])
    return (is_first or _is_unrolled(node)) and any(each is node.inputs[0] for each in fused)


def _is_unrolled(node: gs.Node) -> bool:
    """Return whether a node reduces so few elements at a time that TensorRT uses slices for it."""
    if node.op == "Slice" or not (shape := node.inputs[0].shape):
        return False
    axes = [node.attrs.get("axis", -1)]
    if node.op == "LayerNormalization":
        axes = list(range(axes[0] % len(shape), len(shape)))
    elif node.op in _SUMS:
        axes = walk.axes(node) or list(range(len(shape)))
    sizes = [shape[axis] for axis in axes]
    return walk.is_static(sizes) and math.prod(sizes) <= _LONGEST_UNROLLED


avoid = rewriting(reduction_of_a_copy, copy_of_random_numbers, copy_of_routed_tokens)
