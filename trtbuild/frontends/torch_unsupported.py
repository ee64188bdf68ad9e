"""Names every op that has no ONNX translation, where an exporter stops at the first."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.onnx._internal.exporter import _fx_passes, _registration

from trtbuild.diagnosis.report import Blocker
from trtbuild.frontends.torch_adapter import Adapter, module_path
from trtbuild.graph.origins import source_line
from trtbuild.records.graph import Origin

_FIX = (
    "write it with other torch functions, or move it out of the model: before it, with its "
    "result as an input, or after it"
)


def blockers(adapter: Adapter, example: tuple[Any, ...]) -> list[Blocker]:
    registry = _registration.ONNXRegistry.from_torchlib()
    with torch.no_grad(), adapter.as_it_was_made():
        program = torch.export.draft_export(adapter, example)  # it goes on past a branch on data
        program = _fx_passes.decompose_with_registry(program, registry)
    root = _fx_passes.remove_assertion_nodes(program.graph_module)
    graphs = (each.graph for each in root.modules() if isinstance(each, torch.fx.GraphModule))
    return [
        Blocker(
            re.sub(r"\.default$", "", str(node.target)),
            "torch has no translation of this op to ONNX",
            _FIX,
            _origin(node.meta),
        )
        for graph in graphs
        for node in graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and node.users
        and not registry.is_registered(node.target)
    ]


def _origin(notes: dict[str, Any]) -> Origin:
    paths = [path for path, _ in notes.get("nn_module_stack", {}).values()]
    line = source_line(notes.get("stack_trace") or "")
    return Origin(module=module_path(paths[-1] if paths else ""), line=line)
