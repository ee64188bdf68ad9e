"""Names the extra outputs that expose a detector's raw predictions, before NMS.

If no sample contains an object, a broken graph and the reference both return no boxes, and would
agree. So the tensors that NMS reads are kept as outputs during the CPU checks, and removed before
the graph is saved.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from trtbuild.graph import walk

_SUFFIX = " before NMS"


def name_for(output: str) -> str:
    return output + _SUFFIX


def among(names: Iterable[str]) -> set[str]:
    """Return the names that belong to the extra outputs which expose the predictions before NMS."""
    return {name for name in names if name.endswith(_SUFFIX)}


def remove(graph: gs.Graph) -> None:
    if extra := among(tensor.name for tensor in graph.outputs):
        graph.outputs = [tensor for tensor in graph.outputs if tensor.name not in extra]
        walk.tidy(graph)
