"""Lists all the ops of a model that cannot be exported or built; exporters report only one."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from trtbuild.diagnosis import causes, export_causes
from trtbuild.diagnosis.report import Blocker
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import Adapter, module_path
from trtbuild.frontends.torch.explain import escapes
from trtbuild.frontends.torch.explain.call_watcher import (
    ValueReplayer,
    WithContext,
    keeping_every_frame,
)
from trtbuild.frontends.torch.exporting import custom_ops
from trtbuild.frontends.torch.exporting.translations.recurrent import translating_layers
from trtbuild.frontends.torch.guards.size_decisions import SizeTrace
from trtbuild.graph.origins import source_line
from trtbuild.records.graph import Origin, TensorSpec
from trtbuild.targets.target import Target


def blockers(adapter: Adapter, example: tuple[Any, ...], target: Target) -> list[Blocker]:
    """Find each op that has no ONNX translation, or that the target TensorRT cannot run."""
    registry = private.onnx_registry()
    replaying = ValueReplayer()  # This gets the export past branches on data.
    model = WithContext(adapter, lambda *_: replaying)
    with adapter.in_initial_state():
        model(*(tensor.clone() for tensor in example))
    replaying.is_first_run = False
    with adapter.in_initial_state(), translating_layers(adapter), keeping_every_frame():
        program = private.decompose(torch.export.export(model, example, strict=False), registry)
    root = private.remove_assertions(program.graph_module)
    graphs = (each.graph for each in root.modules() if isinstance(each, torch.fx.GraphModule))
    return [
        Blocker(
            node.target.overloadpacket.__name__,
            *advice,
            _origin(node.meta),
            is_unproven=registry.is_registered(node.target),
        )
        for graph in graphs
        for node in graph.nodes
        if isinstance(node.target, private.OpOverload)
        and node.users
        and (advice := _advice(node, registry, target))
    ]


def untranslated(error: BaseException, inputs: Sequence[TensorSpec]) -> Blocker | None:
    """Find in `error`'s traceback which op the dynamo exporter failed on, or else return None."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = (each for frame in frames for each in frame.f_locals.values())
    node = next((n for n in nodes if isinstance(n, torch.fx.Node) and "val" in n.meta), None)
    if node is None or not isinstance(node.target, private.OpOverload):
        return untranslated(error.__cause__, inputs) if error.__cause__ else None
    op, trace = node.target.overloadpacket.__name__, SizeTrace(inputs)
    with suppress(ValueError, AttributeError):  # A branch's subgraph has different inputs.
        trace.start_from(node.graph)
    names = {
        name for each in node.all_input_nodes for name in trace.dimensions(each.meta.get("val"))
    }
    if names:
        return escapes.size_blocker(escapes.EscapeSite("argument", op, _origin(node.meta)), names)
    cause = "torch cannot translate this op to ONNX with these arguments"
    return Blocker(op, cause, export_causes.NO_TRANSLATION[1], _origin(node.meta))


def _advice(node: Any, registry: Any, target: Target) -> tuple[str, str] | None:
    if not registry.is_registered(node.target):
        if not custom_ops.is_custom(node.target):
            return export_causes.NO_TRANSLATION
        return None if custom_ops.has_symbolic(node.target) else export_causes.CUSTOM_OP
    is_sized_by_data = node.meta.get("unbacked_bindings") and torch.is_tensor(node.meta["val"])
    is_refused = is_sized_by_data and not target.has("data_dependent_shapes")
    return causes.shaped_by_data("NonZero", target) if is_refused else None


def _origin(meta: dict[str, Any]) -> Origin:
    paths = [path for path, _ in meta.get("nn_module_stack", {}).values()]
    line = source_line(meta.get("stack_trace") or "")
    return Origin(module=module_path(paths[-1] if paths else ""), line=line)
