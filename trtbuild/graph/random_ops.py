"""Finds the nodes that generate random numbers, and supplies fixed values to use instead.

The fixed values make it possible to compare the outputs of two versions of a model.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import input_usage, walk

OPS = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
# The length of the table of random values. It is prime, so that rows of a tensor rarely repeat.
PERIOD = 65521


def draws(node: gs.Node) -> bool:
    """Return whether the node generates random numbers."""
    if node.op == "Dropout":
        training = walk.optional(node, 2)
        return training is not None and walk.scalar(training) is not False
    return node.op in OPS and not node.domain


def nodes(graph: gs.Graph) -> list[gs.Node]:
    return list(filter(draws, walk.nodes(graph)))


def reached(graph: gs.Graph) -> set[str]:
    """Return the names of the graph outputs whose values depend on a random op."""
    sources = [node for node in graph.nodes if draws(node) or any(map(nodes, walk.bodies(node)))]
    noisy = input_usage.dependents(graph, (tensor for node in sources for tensor in node.outputs))
    return {tensor.name for tensor in graph.outputs if id(tensor) in noisy}


def fixed(distribution: str, shape: tuple[int, ...]) -> Array:
    """Return repeatable random values, so that two models under comparison get the same noise.

    The values depend only on the distribution and the shape, because a random call in torch cannot
    be matched to its ONNX node once the graph is exported and rewritten.
    """
    return np.resize(table(distribution), shape)


@cache
def table(distribution: str) -> Array:
    rng = np.random.default_rng(0)
    draw = rng.random if distribution == "uniform" else rng.standard_normal
    return draw(PERIOD, np.float32)
