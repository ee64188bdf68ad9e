"""Checks a detector by its raw head where no sample has a detection.

Two empty lists of boxes always agree. So the outputs that NMS reads stay outputs of the graph
through the checks on the CPU, and are removed before the graph is saved.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from trtbuild.graph import walk

_SUFFIX = " before NMS"


def name_for(output: str) -> str:
    return output + _SUFFIX


def among(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.endswith(_SUFFIX)}


def remove(graph: gs.Graph) -> None:
    if extra := among(tensor.name for tensor in graph.outputs):
        graph.outputs = [tensor for tensor in graph.outputs if tensor.name not in extra]
        walk.tidy(graph)
