"""The nodes that draw noise."""

from __future__ import annotations

from functools import cache

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import input_usage, walk

OPS = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
PERIOD = 65521  # a prime, so that no two rows of a usual tensor get the same noise


def draws(node: gs.Node) -> bool:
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
    """The noise that every side of a check gets: a function of the shape alone.

    A draw has no identity that survives an export and the passes, so all read the same table.
    """
    return np.resize(table(distribution), shape)


@cache
def table(distribution: str) -> Array:
    rng = np.random.default_rng(0)
    draw = rng.random if distribution == "uniform" else rng.standard_normal
    return draw(PERIOD, np.float32)
