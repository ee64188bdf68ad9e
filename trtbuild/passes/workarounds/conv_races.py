"""Makes an fp32 convolution wait for the other operand of the arithmetic that is fused into it.

TensorRT-RTX's fused kernel reads that operand, such as a residual, without waiting for the kernel
before it. If that is the convolution that writes the operand, as in a ResNet's projection shortcut,
some pixels come out wrong in some calls. This has not been seen in fp16.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import or_

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.tf32 import PRODUCTS, may_round_to_tf32
from trtbuild.passes.barriers import delayed, is_a_delay
from trtbuild.passes.framework import Context, Replacement, rewriting, rule
from trtbuild.passes.workarounds.kernels import ARITHMETIC, CONVS, POINTWISE, POOLS, writers

_LIBRARY_KERNELS = (*PRODUCTS, *POOLS)
"""The ops that TensorRT runs with prebuilt kernels. Those that it generates are waited for."""


class _Dependencies:
    """Tells whether a tensor depends on the values of another, and not just on its shape."""

    def __init__(self, graph: gs.Graph) -> None:
        # A tensor's sources are a bit set, since a walk for each question would take cubic time.
        self._places: dict[int, int] = {}
        self._sources: dict[int, int] = {}
        for scope in walk.graphs(graph):
            for node in walk.in_order(scope):
                sources = self._sources_of(walk.operands(node))
                self._sources |= {id(t): sources for t in node.outputs if walk.is_float(t)}

    def goes_into(self, source: gs.Tensor, tensors: Iterable[gs.Tensor]) -> bool:
        return bool(self._sources_of(tensors) & self._bit(source))

    def _sources_of(self, tensors: Iterable[gs.Tensor]) -> int:
        return reduce(or_, (self._bit(t) | self._sources.get(id(t), 0) for t in tensors), 0)

    def _bit(self, tensor: gs.Tensor) -> int:
        return 1 << self._places.setdefault(id(tensor), len(self._places))


def avoid(graph: gs.Graph, context: Context) -> None:
    if not any(map(_is_an_fp32_conv, walk.nodes(graph))):
        return
    known = _Dependencies(graph)
    sides = {n.name: _racing_side(n, known) for n in walk.nodes(graph) if n.op in ARITHMETIC}

    @rule(*ARITHMETIC)
    def convolution_made_to_wait(node: gs.Node, op: Formula, context: Context) -> Replacement:
        operands = list(node.inputs)
        if (side := sides.pop(node.name, None)) is None or not context.rank(operands[1 - side]):
            return None
        operands[side] = delayed(op, operands[side], operands[1 - side])
        return op.clone(node, *operands)

    rewriting(convolution_made_to_wait)(graph, context)


def _racing_side(node: gs.Node, known: _Dependencies) -> int | None:
    """Return the index of an operand whose convolution must wait for the other operand, if any."""
    left, right = node.inputs
    if any(is_a_delay(walk.producer(each)) for each in (left, right)):
        return None
    return 0 if _may_race(left, right, known) else 1 if _may_race(right, left, known) else None


def _may_race(result: gs.Tensor, other: gs.Tensor, known: _Dependencies) -> bool:
    """Return whether a convolution that gives `result` may run right after `other`'s layer."""
    convs = list(filter(_is_an_fp32_conv, writers(result, POINTWISE)))
    if not convs or not any(each.op in _LIBRARY_KERNELS for each in writers(other)):
        return False
    for conv in (each for each in convs if not known.goes_into(each.outputs[0], [other])):
        # An identity shortcut is safe, since the block's other layers must run in between.
        between = (tensor for each in writers(conv.inputs[0]) for tensor in each.inputs)
        if not known.goes_into(other, between):
            return True
    return False


def _is_an_fp32_conv(node: gs.Node) -> bool:
    return node.op in CONVS and may_round_to_tf32(node)
