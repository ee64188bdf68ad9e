"""Estimates the FLOPs and the memory that a graph needs at one input shape."""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.projections import Projection
from trtbuild.graph.sizes.shapes import Trace

MATMULS_AND_CONVS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Attention")
_LARGEST_TENSOR = 1 << 28  # elements, which is 1 GiB of float32


def multiplies(node: gs.Node) -> bool:
    """Return whether a node is a matmul or a convolution. An Einsum counts if it is a layer."""
    return node.op in MATMULS_AND_CONVS or Projection.of(node) is not None


def flops(node: gs.Node, trace: Trace) -> int:
    """Estimate FLOPs: 2 per multiply-add for a matmul or convolution, else 1 per output element."""
    results = sum(map(trace.elements, node.outputs))
    if not multiplies(node):
        return results
    left, right = (trace.shape(tensor) for tensor in node.inputs[:2])
    if not left or not right:
        return results
    if node.op == "Conv":
        return 2 * results * math.prod(right[1:])
    if node.op == "ConvTranspose":
        return 2 * math.prod(left) * math.prod(right[1:])
    if node.op == "Attention":
        return 4 * math.prod(left) * right[-2]
    return 2 * results * (left[0] if node.attrs.get("transA") else left[-1])


def total_flops(graph: gs.Graph, trace: Trace) -> int:
    return sum(flops(node, trace) * times for node, times in trace.runs(graph))


def fits_a_cpu(graph: gs.Graph, trace: Trace, max_gflops: float, fraction: float = 1) -> bool:
    """Return whether the graph is cheap enough to run on a CPU, with the shapes in `trace`.

    It must need at most `max_gflops`, and no tensor may be too large. A `fraction` below 1 tightens
    both limits: the FLOPs by `fraction`, and the tensor size by its square.
    """
    largest = max(
        (trace.elements(t) for node in walk.nodes(graph) for t in node.outputs), default=0
    )
    is_small = largest <= _LARGEST_TENSOR * fraction**2
    return is_small and total_flops(graph, trace) <= max_gflops * 1e9 * fraction
