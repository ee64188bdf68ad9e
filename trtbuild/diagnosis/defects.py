"""Rejects nodes that pass ONNX's checker but have no defined result, such as a stride of 0."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtbuild.diagnosis.report import Blocker, report
from trtbuild.errors import ModelError
from trtbuild.graph import walk
from trtbuild.graph.origins import Origins
from trtbuild.records.graph import Origin

_POSITIVE = ("blocksize", "group", "strides", "dilations", "kernel_shape")
_FIX = "fix the model, or the exporter that wrote this ONNX file"


def refuse_defects(graph: gs.Graph, origins: Origins) -> None:
    """Raise an error if any node has no defined result, such as an integer division by zero.

    TensorRT would crash on such a node, or constant folding would hide the mistake.
    """
    blockers = [
        Blocker(node.op, defect, _FIX, origins.get(node.name, Origin()), node.name)
        for node in walk.nodes(graph)
        if not node.domain and (defect := _defect(node))
    ]
    if blockers:
        raise ModelError(report("this model cannot be built", blockers), key=("model",))


def _defect(node: gs.Node) -> str | None:
    divisor = walk.constant(node.inputs[1]) if node.op in ("Div", "Mod") else None
    if divisor is not None and divisor.dtype.kind in "iu" and not divisor.all():
        return "the node divides an integer by a constant zero"
    for name in filter(node.attrs.__contains__, _POSITIVE):
        value = node.attrs[name]
        if any(each < 1 for each in (value if isinstance(value, list | tuple) else [value])):
            return f"the attribute `{name}` is {value}, but must be at least 1"
    return None
