"""Finds the layers that a speed pass can write in another form, and cuts each out in both forms."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from trtbuild.cache.digests import of_value
from trtbuild.diagnosis.subgraphs import Subgraph, SubgraphExtractor
from trtbuild.graph import cost, walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.sizes import shapes
from trtbuild.passes.accumulation import widen_sums
from trtbuild.passes.framework import Context, Pass

_NEIGHBOURS = 2  # A layer's speed depends on what TensorRT fuses with it, this many nodes away.
_FLOPS_PER_BYTE = 100  # A GPU does about this much arithmetic in the time that it moves a byte.


@dataclass(frozen=True)
class Choice:
    """Layers of one size that a pass can rewrite. Only the first of them is timed."""

    step: Pass
    nodes: Sequence[str]
    piece: Subgraph
    """The first layer with its neighbours, as the model has them."""
    identity: str
    """A hash of the subgraph's ops and sizes, which leaves out its names and its weights."""
    work: int
    """The estimated cost of all these layers together, in FLOPs."""

    def forms(self, context: Context) -> tuple[gs.Graph, gs.Graph]:
        """Return the subgraph with the pass applied, and without."""
        own = replace(context, inputs=self.piece.inputs, profiles=self.piece.profiles or ())
        rewritten, plain = (skeleton.copy(self.piece.graph) for _ in range(2))
        shapes.infer(rewritten)
        self.step.run(rewritten, replace(own, only=self.nodes[:1]))
        for graph in (rewritten, plain):
            shapes.infer(graph)
            if context.target.has("strong_typing"):
                widen_sums(graph, own)
        return rewritten, plain


def choices(graph: gs.Graph, passes: Sequence[Pass], context: Context) -> list[Choice]:
    """Return what each of `passes` could rewrite in a 16-bit graph, the costliest layers first."""
    extractor = SubgraphExtractor(graph, context.inputs, context.profiles)
    if not extractor.traces:
        return []
    alike = defaultdict(list)
    for step in passes:
        for node in _rewritten_by(step, graph, context):
            piece = extractor.extract(_around(node))
            if piece.profiles is not None and piece.graph.outputs:
                alike[step, _identity(piece, node)].append((node.name, piece))
    at_opt, found = extractor.traces[1], []
    for (step, identity), layers in alike.items():
        nodes, piece = [name for name, _ in layers], layers[0][1]
        work = sum(
            cost.flops(node, at_opt) + 2 * _FLOPS_PER_BYTE * at_opt.elements(node.outputs[0])
            for node in piece.graph.nodes
        )
        found.append(Choice(step, nodes, piece, identity, work * len(nodes)))
    return sorted(found, key=lambda each: -each.work)


def _rewritten_by(step: Pass, graph: gs.Graph, context: Context) -> Iterator[gs.Node]:
    shapes.infer(copy := skeleton.copy(graph))
    step.run(copy, watched := replace(context, rewritten=set()))
    return (node for node in graph.nodes if node.name in watched.rewritten)


def _around(node: gs.Node) -> list[gs.Node]:
    """Return a node with its nearest producers and consumers, up to another costly layer."""
    found, upstream, downstream = [node], [node], [node]
    for _ in range(_NEIGHBOURS):
        upstream = [maker for each in upstream for t in each.inputs for maker in t.inputs]
        downstream = [user for each in downstream for t in each.outputs for user in t.outputs]
        found += [each for each in (*upstream, *downstream) if not walk.bodies(each)]
        upstream, downstream = (
            [each for each in side if not cost.multiplies(each)] for side in (upstream, downstream)
        )
    return found


def _identity(piece: Subgraph, centre: gs.Node) -> str:
    spans = [
        [[profile.get(str(size), size) for size in spec.shape] for spec in piece.inputs]
        for profile in piece.profiles or ()
    ]
    nodes = [
        [node.op, node is centre, str(node.attrs), [_described(each) for each in node.inputs]]
        for node in piece.graph.nodes
    ]
    return of_value([spans, nodes])


def _described(tensor: gs.Tensor) -> object:
    if (values := walk.constant(tensor)) is None:
        return str(walk.dtype_of(tensor))
    return values.tolist() if values.dtype.kind == "i" and values.ndim < 2 else values.shape
