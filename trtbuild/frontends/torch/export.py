"""torch's two ONNX exporters, each giving a graph with the recipe's names."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_graphsurgeon as gs
import torch
from onnx import TensorProto
from onnxscript import opset18

from trtbuild import logs
from trtbuild.errors import ModelError, TrtbuildError
from trtbuild.frontends.source import Export
from trtbuild.frontends.torch import guards, private
from trtbuild.frontends.torch.adapter import Adapter, module_path
from trtbuild.frontends.torch.explain import escapes
from trtbuild.frontends.torch.explain.calls import keeping_every_frame
from trtbuild.frontends.torch.optimizer import optimize
from trtbuild.frontends.torch.translations.recurrent import translating_layers
from trtbuild.frontends.torch.translations.scripted import translating_scripts
from trtbuild.graph import files, walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.origins import read_origins
from trtbuild.profiles.points import Assumption
from trtbuild.recipe import usercode
from trtbuild.records.graph import TensorSpec

OPSET = 20  # the newest that TensorRT 10.3 documents


@dataclass(frozen=True)
class Request:
    adapter: Adapter
    inputs: Sequence[TensorSpec]
    example: tuple[Any, ...]
    outputs: Sequence[str]

    @property
    def axes(self) -> dict[str, dict[int, str]]:
        """By a stand-in for each input's name, which the exporters' own tensors may have too."""
        return {
            f"trtbuild_input_{index}": {i: s for i, s in enumerate(spec.shape) if type(s) is str}
            for index, spec in enumerate(self.inputs)
        }


def export(exporter: str, request: Request, scratch: Path) -> Export:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "model.onnx")
        try:
            with logs.python_silenced(), request.adapter.as_it_was_made():
                assumptions = EXPORTERS[exporter](request, path)
        except TrtbuildError:
            raise
        except Exception as error:  # an exporter raises whatever the traced code did
            raise ModelError(_gist(error)) from error
        skeleton = files.read(path)
    origins = {
        name: origin.model_copy(update={"module": module_path(origin.module)})
        for name, origin in read_origins(skeleton.model.graph).items()
    }
    graph = skeleton.to_graph()
    _name_interface(graph, request)
    return Export(graph, origins, exporter, assumptions)


def _dynamo(request: Request, path: Path) -> list[Assumption]:
    axes = request.axes
    with translating_layers(request.adapter), keeping_every_frame():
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
    program.save(path, external_data=True)
    for weight in (*weights, *program.model.graph.initializers.values()):
        weight.const_value = None  # onnxscript's global rules keep the last graph that they saw
    return guards.assumptions(program.exported_program, request.inputs)


def _square_root(size: Any) -> Any:
    """torch.export follows `math.sqrt` of a dynamic size, which the exporter cannot translate."""
    return opset18.Sqrt(opset18.Cast(size, to=TensorProto.FLOAT))


def _torchscript(request: Request, path: Path) -> list[Assumption]:
    model, example = request.adapter, request.example
    escaped = escapes.watch(model, request.inputs, example)
    if escapes.on_data(escaped, padding=False):  # even if all samples go the same way
        raise ModelError("it would keep only what the sample's data led to")
    with (
        model.as_it_was_made(),
        translating_scripts(OPSET),
        logs.native_code_silenced(),
        mock.patch(private.ONNX_LOG),  # it prints whole graphs to standard output
    ):
        if model.has_scripts:
            model = torch.jit.trace(model, example, check_trace=False)  # the exporter's own cannot
        torch.onnx.export(
            model,
            example,
            str(path),
            dynamo=False,
            opset_version=OPSET,
            input_names=list(request.axes),
            dynamic_axes=request.axes,
            verbose=True,  # keeps the source lines
        )
    return escapes.assumptions(escaped, request.inputs)


EXPORTERS = {"dynamo": _dynamo, "torchscript": _torchscript}


def _name_interface(graph: gs.Graph, request: Request) -> None:
    exported = {tensor.name: tensor for tensor in graph.inputs}
    graph.inputs = []
    for stand_in, spec in zip(request.axes, request.inputs, strict=True):
        tensor = exported.get(stand_in)  # the TorchScript exporter drops an unused input
        graph.inputs.append(tensor or gs.Variable("", np.dtype(spec.dtype), list(spec.shape)))
        graph.inputs[-1].name = spec.name
    if len(graph.outputs) != len(request.outputs):
        raise ModelError(f"its graph has {len(graph.outputs)} outputs for {request.outputs}")
    results, graph.outputs = list(graph.outputs), []
    for name, result in zip(request.outputs, results, strict=True):
        graph.outputs.append(gs.Variable(name, walk.dtype_of(result), result.shape))
        Ops(graph, f"{name}/output").replace(graph.outputs[-1], result)
    walk.tidy(graph)


def _gist(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if re.search("conflicts between user-specified ranges|Constraints violated", str(error)):
        return "it froze a dynamic dimension"
    return re.sub(r"\s*Please feel free to request.*", "", usercode.describe(error))
