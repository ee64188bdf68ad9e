"""Runs torch's two ONNX exporters, dynamo and TorchScript, and names the inputs and outputs."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_graphsurgeon as gs
import onnx_ir
import torch
from onnx import TensorProto
from onnxscript import opset18

from trtbuild import logs
from trtbuild.errors import ModelError, TrtbuildError
from trtbuild.frontends.source import Export, ExportBlocked
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import Adapter, module_path
from trtbuild.frontends.torch.explain import escapes, unsupported
from trtbuild.frontends.torch.explain.call_watcher import keeping_every_frame
from trtbuild.frontends.torch.exporting import OPSET
from trtbuild.frontends.torch.exporting.lowering import lowering_each_call_once
from trtbuild.frontends.torch.exporting.optimizer import optimize
from trtbuild.frontends.torch.exporting.plugin_calls import PluginCalls
from trtbuild.frontends.torch.exporting.shape_cache import caching_shapes
from trtbuild.frontends.torch.exporting.translations.recurrent import translating_layers
from trtbuild.frontends.torch.exporting.translations.scripted import translating_scripts
from trtbuild.frontends.torch.guards import size_decisions
from trtbuild.frontends.torch.guards.coverage import PathCoverage
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.graph.io.skeleton import LARGEST_INLINE, Skeleton, weight_info
from trtbuild.graph.ops import Ops
from trtbuild.graph.origins import read_origins
from trtbuild.profiles.points import export_sizes
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec
from trtbuild.tracking import usercode


@dataclass(frozen=True)
class ExportRequest:
    adapter: Adapter
    inputs: Sequence[TensorSpec]
    example: tuple[Any, ...]
    outputs: Sequence[str]
    profiles: Sequence[Profile]
    scratch: Path
    """A folder for temporary files."""

    @property
    def axes(self) -> dict[str, dict[int, str]]:
        """The dynamic axes of each input, keyed by a placeholder name.

        The real names are set after the export, since they could clash with the exporter's internal
        tensor names.
        """
        return {
            f"trtbuild_input_{index}": {i: s for i, s in enumerate(spec.shape) if type(s) is str}
            for index, spec in enumerate(self.inputs)
        }


def export(exporter: str, request: ExportRequest) -> Export:
    """Export the model with the named exporter. Raises ModelError if that exporter fails."""
    plugins = PluginCalls()
    try:
        with logs.python_silenced(), request.adapter.in_initial_state(), plugins.recording():
            skeleton, coverage = EXPORTERS[exporter](request)
    except TrtbuildError:
        raise
    except Exception as error:  # An exporter passes on any error from the traced code.
        if blocker := unsupported.untranslated(error, request.inputs):
            raise ExportBlocked(_root_cause(error), [blocker]) from error
        raise ModelError(_root_cause(error)) from error
    origins = {
        name: origin.model_copy(update={"module": module_path(origin.module)})
        for name, origin in read_origins(skeleton.model.graph).items()
    }
    graph = skeleton.to_graph()
    _name_interface(graph, request)
    warnings = []
    if coverage.gaps:
        warnings.append(
            "the model branches on its sizes, and not every path is proved to be checked: "
            f"{coverage.gaps[0]}"
        )
    return Export(graph, origins, exporter, coverage.points, warnings, plugins.take_from(graph))


def _dynamo(request: ExportRequest) -> tuple[Skeleton, PathCoverage]:
    axes, trace = request.axes, size_decisions.SizeTrace(request.inputs, is_complete=True)
    with (
        translating_layers(request.adapter),
        keeping_every_frame(),
        trace.recording(request.adapter),
        mock.patch.object(torch.export, "export", caching_shapes()(torch.export.export)),
        lowering_each_call_once(),
    ):
        program = torch.onnx.export(
            request.adapter,
            request.example,
            dynamo=True,
            opset_version=OPSET,
            input_names=list(axes),
            dynamic_shapes=(tuple(axes.values()),) if any(axes.values()) else None,
            custom_translation_table={torch.sym_sqrt: _square_root},
            optimize=False,
            verbose=False,
        )
    weights = list(program.model.graph.initializers.values())
    optimize(program.model)
    weights += program.model.graph.initializers.values()
    skeleton = _skeleton_of(program.model)
    for weight in weights:
        # Free the weights, since onnxscript's global rewrite rules keep the last graph alive.
        weight.const_value = None
    trace.start_from(program.exported_program.graph)
    coverage = PathCoverage(request.profiles)
    if not trace.constants():  # A frozen dimension is reported by name later.
        coverage.cover(trace, partial(size_decisions.trace, request.adapter, request.inputs, ()))
    return skeleton, coverage


def _skeleton_of(model: onnx_ir.Model) -> Skeleton:
    """Convert the model to a `Skeleton`: an ONNX proto whose large weights are kept outside it.

    The weights are not copied, and still share memory with torch's tensors.
    """
    weights = {}
    for name, value in list(model.graph.initializers.items()):
        if value.const_value is not None and value.const_value.size > LARGEST_INLINE:
            weights[name] = np.ascontiguousarray(value.const_value.numpy())
            del model.graph.initializers[name]
    proto = onnx_ir.to_proto(model)
    proto.graph.input.extend(weight_info(name, values) for name, values in weights.items())
    return Skeleton(proto, weights)


def _square_root(size: Any) -> Any:
    """Translate `math.sqrt` of a dynamic size, for which the exporter has no translation."""
    return opset18.Sqrt(opset18.Cast(size, to=TensorProto.FLOAT))


def _torchscript(request: ExportRequest) -> tuple[Skeleton, PathCoverage]:
    escaped = escapes.watch(request.adapter, request.inputs, request.example)
    # A branch on data is refused even if all the samples take the same side of it.
    if escapes.on_data(escaped, padding=False):
        raise ModelError(
            "the model's Python reads the data in a tensor, and a trace would record only what it "
            "does for the example input"
        )
    with tempfile.TemporaryDirectory(dir=request.scratch) as folder:
        path = Path(folder, "model.onnx")
        _write_torchscript(request, path)
        skeleton = files.read(path)
    return skeleton, _script_coverage(request, escaped)


def _write_torchscript(request: ExportRequest, path: Path) -> None:
    model, example = request.adapter, request.example
    with (
        model.in_initial_state(),
        translating_scripts(OPSET),
        logs.native_code_silenced(),
        mock.patch(private.ONNX_LOG),  # It would print whole graphs to standard output.
    ):
        if model.has_scripts:
            # The exporter's built-in trace fails on a model that has scripted submodules.
            model = torch.jit.trace(model, example, check_trace=False)
        torch.onnx.export(
            model,
            example,
            str(path),
            dynamo=False,
            opset_version=OPSET,
            input_names=list(request.axes),
            dynamic_axes=request.axes,
            verbose=True,  # This keeps each node's source line.
        )


def _script_coverage(request: ExportRequest, escaped: escapes.Escapes) -> PathCoverage:
    """Choose input shapes that test each size-dependent branch, for a TorchScript export.

    TorchScript's tracer does not record conditions on sizes, so the model is also traced with
    torch.export to find them, where that works.
    """
    coverage = PathCoverage(request.profiles)
    sites = {site for site, each in escaped.items() if each.follows_sizes}
    if not sites or not any(spec.dimensions for spec in request.inputs):
        return coverage
    trace_at = partial(size_decisions.trace, request.adapter, request.inputs, request.example)
    first = trace_at(export_sizes(request.profiles))
    if first.is_complete:
        coverage.cover(first, trace_at)
    unseen = [site for site in sites if not first.is_complete or site.origin in first.conversions]
    coverage.gaps += [f"torch.export cannot follow {site.origin.line}" for site in unseen]
    if coverage.gaps:
        coverage.add_sizes(escapes.branch_thresholds(escaped))
    return coverage


EXPORTERS = {"dynamo": _dynamo, "torchscript": _torchscript}


def _name_interface(graph: gs.Graph, request: ExportRequest) -> None:
    """Give the graph's inputs and outputs the names from the recipe."""
    exported = {tensor.name.removesuffix(private.RETURNED_INPUT): tensor for tensor in graph.inputs}
    graph.inputs = []
    for placeholder, spec in zip(request.axes, request.inputs, strict=True):
        tensor = exported.get(placeholder)  # The TorchScript exporter drops unused inputs.
        graph.inputs.append(tensor or gs.Variable("", np.dtype(spec.dtype), list(spec.shape)))
        graph.inputs[-1].name = spec.name
    if len(graph.outputs) != len(request.outputs):
        raise ModelError(
            f"the exported graph has {len(graph.outputs)} outputs, but the model returns "
            f"{request.outputs}"
        )
    results, graph.outputs = list(graph.outputs), []
    for name, result in zip(request.outputs, results, strict=True):
        graph.outputs.append(gs.Variable(name, walk.dtype_of(result), result.shape))
        Ops(graph, f"{name}/output").replace(graph.outputs[-1], result)
    walk.tidy(graph)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if re.search("conflicts between user-specified ranges|Constraints violated", str(error)):
        return "it froze a dynamic dimension"
    return re.sub(r"\s*Please feel free to request.*", "", usercode.describe(error))
