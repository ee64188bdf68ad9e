"""The nodes that draw noise."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.graph import walk

OPS = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


def draws(node: gs.Node) -> bool:
    if node.op == "Dropout":
        training = walk.optional(node, 2)
        return training is not None and walk.scalar(training) is not False
    return node.op in OPS and not node.domain


def nodes(graph: gs.Graph) -> list[gs.Node]:
    return list(filter(draws, walk.nodes(graph)))
