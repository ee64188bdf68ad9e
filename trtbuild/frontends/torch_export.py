"""torch's two ONNX exporters, each giving a graph with the recipe's names."""

from __future__ import annotations

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import torch

from trtbuild import usercode
from trtbuild.errors import ModelError
from trtbuild.frontends.source import Export
from trtbuild.frontends.torch_adapter import SCOPE, Adapter
from trtbuild.graph import files, walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.origins import read_origins
from trtbuild.records.graph import TensorSpec

OPSET = 20  # the newest that TensorRT 10.3 documents


def export(
    exporter: str,
    adapter: Adapter,
    inputs: Sequence[TensorSpec],
    example: tuple[Any, ...],
    outputs: Sequence[str],
) -> Export:
    axes = [{i: s for i, s in enumerate(spec.shape) if isinstance(s, str)} for spec in inputs]
    with tempfile.TemporaryDirectory(prefix="trtbuild-") as folder:
        path = Path(folder, "model.onnx")
        try:
            with _quiet(), torch.no_grad():
                EXPORTERS[exporter](adapter, example, axes, path)
        except Exception as error:  # an exporter raises whatever the traced code did
            raise ModelError(usercode.describe(_root_cause(error)), key=("model",)) from error
        skeleton = files.read(path)
    origins = {
        name: origin.model_copy(update={"module": origin.module.removeprefix(SCOPE).lstrip(".")})
        for name, origin in read_origins(skeleton.model.graph).items()
    }
    graph = skeleton.to_graph()
    _name_interface(graph, inputs, outputs)
    return Export(graph, origins, exporter)


def _dynamo(adapter: Adapter, example: tuple[Any, ...], axes: list[Any], path: Path) -> None:
    program = torch.onnx.export(
        adapter,
        example,
        dynamo=True,
        opset_version=OPSET,
        input_names=[_placeholder(index) for index in range(len(example))],
        dynamic_shapes=(tuple(axes),) if any(axes) else None,
        verbose=False,
    )
    program.save(path, external_data=True)


def _torchscript(adapter: Adapter, example: tuple[Any, ...], axes: list[Any], path: Path) -> None:
    names = [_placeholder(index) for index in range(len(example))]
    torch.onnx.export(
        adapter,
        example,
        str(path),
        dynamo=False,
        opset_version=OPSET,
        input_names=names,
        dynamic_axes=dict(zip(names, axes, strict=True)),
    )


EXPORTERS = {"dynamo": _dynamo, "torchscript": _torchscript}


def _placeholder(index: int) -> str:
    """The real names come later, since the exporters' own tensors may have them too."""
    return f"trtbuild_input_{index}"


def _name_interface(graph: gs.Graph, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> None:
    exported = {tensor.name: tensor for tensor in graph.inputs}
    graph.inputs = []
    for index, spec in enumerate(inputs):  # the TorchScript exporter drops an unused input
        tensor = exported.get(_placeholder(index))
        graph.inputs.append(tensor or gs.Variable("", np.dtype(spec.dtype), list(spec.shape)))
        graph.inputs[-1].name = spec.name
    if len(graph.outputs) != len(outputs):
        raise ModelError(f"its graph has {len(graph.outputs)} outputs, not {len(outputs)}")
    results, graph.outputs = list(graph.outputs), []
    for name, result in zip(outputs, results, strict=True):
        graph.outputs.append(gs.Variable(name, walk.dtype_of(result), result.shape))
        Ops(graph, f"{name}/output").replace(graph.outputs[-1], result)
    walk.tidy(graph)


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters print pages about routes that they then recover from. `-v` shows them."""
    with ExitStack() as stack:
        if not logging.getLogger("trtbuild").isEnabledFor(logging.INFO):
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield
