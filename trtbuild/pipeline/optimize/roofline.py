"""Compares each layer's time with the least that its arithmetic and memory traffic allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from trtbuild.engine.peaks import Peaks
from trtbuild.engine.worker.timing import ProfiledLayer
from trtbuild.graph import cost, walk
from trtbuild.graph.sizes.shapes import Trace
from trtbuild.records.graph import Origin
from trtbuild.records.latency import LayerTime

_MOVING = frozenset(
    """Cast Concat DepthToSpace Expand Flatten Identity Pad Reshape Slice SpaceToDepth Split Squeeze
    Tile Transpose Unsqueeze""".split()
)
_RATES = {"Float": 0.5, "Int8": 2, "FP8": 2}  # These are relative to 16-bit arithmetic.
_LAUNCH_MS = 0.01  # With the profiler on, even an empty kernel takes nearly this long.
_PLAIN_CORES = 1 / 16  # CUDA cores reach about this share of the tensor cores' rate.
_NEAR_THE_LIMIT = 0.5


@dataclass(frozen=True)
class Roofline:
    """Explains the profile of one plan at one shape, from the graph that it was built from."""

    graph: gs.Graph
    trace: Trace
    peaks: Peaks
    origins: Mapping[str, Origin]

    def ranked(self, layers: Sequence[ProfiledLayer]) -> tuple[LayerTime, ...]:
        """Return the layers with their least times and reasons, the most time lost first."""
        nodes = {node.name: node for node in self.graph.nodes}
        # Copy kernels around a matmul list its node too, so its FLOPs count for the slowest layer.
        slowest = {name: each for each in sorted(layers, key=lambda e: e.ms) for name in each.nodes}
        explained = []
        for layer in layers:
            named = (nodes[name] for name in layer.nodes if name in nodes)
            held = [n for n in named if not cost.multiplies(n) or slowest[n.name] is layer]
            explained.append(self._explained(layer, held))
        return tuple(sorted(explained, key=lambda each: -each.lost_ms))

    def _explained(self, layer: ProfiledLayer, nodes: Sequence[gs.Node]) -> LayerTime:
        paths = (self.origins[name].module for name in layer.nodes if name in self.origins)
        modules = tuple(filter(None, dict.fromkeys(paths))) or layer.nodes
        if all(node.op in _MOVING for node in nodes):
            return LayerTime(name=layer.name, modules=modules, ms=layer.ms, reason="a copy")
        flops = sum(cost.flops(node, self.trace) for node in nodes if cost.multiplies(node))
        arithmetic = 1000 * flops / (self.peaks.flops * _RATES.get(layer.dtype, 1))
        traffic = 1000 * self._bytes_moved(nodes) / self.peaks.bandwidth
        return LayerTime(
            name=layer.name,
            modules=modules,
            ms=layer.ms,
            least_ms=max(arithmetic, traffic),
            reason=_reason(layer, nodes, arithmetic / layer.ms, traffic / layer.ms),
        )

    def _bytes_moved(self, nodes: Sequence[gs.Node]) -> int:
        """Return the size of the tensors that a kernel of these nodes must read and write."""
        inside, moved = set(map(id, nodes)), {}
        for node in nodes:
            is_a_lookup = node.op.startswith("Gather")  # It reads only the rows that it returns.
            for tensor in node.inputs[1:] if is_a_lookup else node.inputs:
                if tensor.name and not any(id(each) in inside for each in tensor.inputs):
                    moved[tensor.name] = tensor
            for tensor in node.outputs:
                if not tensor.outputs or any(id(each) not in inside for each in tensor.outputs):
                    moved[tensor.name] = tensor
        return sum(self.trace.elements(each) * _stored_size(each) for each in moved.values())


def _stored_size(tensor: gs.Tensor) -> int:
    """Return the bytes of one element, in the narrower dtype if a kernel would fuse a Cast."""
    source = walk.producer(tensor, "Cast", "DequantizeLinear")
    forms = [tensor, source.inputs[0]] if source else [tensor]
    forms += [node.outputs[0] for node in tensor.outputs if node.op in ("Cast", "QuantizeLinear")]
    return min((dtype.itemsize for dtype in map(walk.dtype_of, forms) if dtype), default=4)


def _reason(layer: ProfiledLayer, nodes: Sequence[gs.Node], busy: float, streaming: float) -> str:
    """Say what limits a layer's speed.

    `busy` is its share of the peak arithmetic rate, and `streaming` of the peak memory bandwidth.
    """
    if _is_unfused_attention(nodes):
        return "attention is not fused"
    if layer.ms < _LAUNCH_MS:
        return "too little work for a kernel"
    if busy and layer.dtype == "Float":
        return f"multiplies in TF32, at {busy:.0%} of its peak rate"
    if max(busy, streaming) >= _NEAR_THE_LIMIT:
        return f"near the limit of {'arithmetic' if busy > streaming else 'memory bandwidth'}"
    if busy and max(busy, streaming) < _PLAIN_CORES:
        return f"probably off the tensor cores: {busy:.1%} of their rate"
    if busy > streaming:
        return f"a slow kernel: {busy:.0%} of the tensor cores' rate"
    return f"a slow kernel: {streaming:.0%} of the memory bandwidth"


def _is_unfused_attention(nodes: Sequence[gs.Node]) -> bool:
    """Return whether a layer holds an attention's softmax, and neither of its matmuls."""
    if any(map(cost.multiplies, nodes)):
        return False
    readers = [user for node in nodes if node.op == "Softmax" for user in node.outputs[0].outputs]
    for _ in range(3):  # A mask's guard and casts may come between.
        if any(each.op == "MatMul" for each in readers):
            return True
        readers = [user for each in readers for user in each.outputs[0].outputs]
    return False
