"""Loads an existing ONNX file as the source model, and applies the recipe's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.data import Array, Arrays
from trtbuild.errors import ModelError, RecipeError, first_line, listed, suggest
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.source import Export
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.graph.io.skeleton import Skeleton
from trtbuild.graph.ops import Ops
from trtbuild.graph.origins import read_origins
from trtbuild.graph.sizes.shapes import spec_of
from trtbuild.profiles.signature import refine, with_state
from trtbuild.recipe.schema.model import Input, Outputs
from trtbuild.records.graph import TensorSpec

_KEY = ("model", "onnx")


class OnnxSource:
    """Implements `Source` for an ONNX file, which onnxruntime runs for the reference outputs."""

    def __init__(self, path: Path, settings: SourceSettings) -> None:
        try:
            skeleton = files.read(path)
        except RecipeError as error:
            error.key = _KEY
            raise
        self.origins = read_origins(skeleton.model.graph)
        self.metadata = {each.key: each.value for each in skeleton.model.metadata_props}
        self.graph = skeleton.to_graph()
        _require_valid(self.graph, path)
        _freeze_inputs(self.graph, settings.inputs)
        _pick_outputs(self.graph, settings.outputs)
        declared = [_declared(tensor, settings) for tensor in self.graph.inputs]
        self.inputs = with_state(refine(declared, settings.inputs), settings.state)
        self.warnings = _plugin_warnings(self.graph)
        self._session: Session | None = None

    def run(self, inputs: Arrays) -> Arrays:
        self._session = self._session or Session(emulated(self.graph))
        dtypes = {tensor.name: walk.dtype_of(tensor) for tensor in self.graph.outputs}
        return {name: v.astype(dtypes[name]) for name, v in self._session(inputs).items()}

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays, scratch: Path
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        yield "the file", lambda: Export(self.graph, self.origins)


def _plugin_warnings(graph: gs.Graph) -> list[str]:
    if not (names := listed(dict.fromkeys(node.op for node in plugins.defined_nodes(graph)))):
        return []
    return [
        f"no CPU runtime has {names}, so the reference uses trtbuild's own definition in standard "
        "ops; the checks do not prove that this definition matches your plugin"
    ]


def _require_valid(graph: gs.Graph, path: Path) -> None:
    for tensor in (*graph.inputs, *graph.outputs):
        if getattr(tensor, "type", "tensor_type") != "tensor_type":
            raise ModelError(
                f"`{tensor.name}` is not a tensor, but a plan's inputs and outputs must be tensors",
                fix="export the model with only tensors as inputs and outputs, not sequences, maps "
                "or optionals",
                key=_KEY,
            )
    # ONNX's checker rejects plugins and onnxruntime's extra ops, and needs a shape on every output.
    if all(node.domain or onnx.defs.has(node.op, graph.opset) for node in walk.nodes(graph)):
        model = Skeleton.of(graph).model
        for info in (*model.graph.input, *model.graph.output):
            info.type.tensor_type.shape.SetInParent()
        try:
            onnx.checker.check_model(model)
            _check_dtypes(model)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise RecipeError(
                f"{path} is not valid ONNX: {first_line(error)}",
                fix="export the model again",
                key=_KEY,
            ) from error


def _check_dtypes(model: onnx.ModelProto) -> None:
    """Run ONNX's type check, with all shapes removed from the model.

    Stored shapes may be stale, or wrong only in a branch that is never taken.
    """
    graphs = [model.graph]
    for graph in graphs:
        graphs += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        del graph.value_info[:]
        for info in (*graph.input, *graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    onnx.shape_inference.infer_shapes(model, check_type=True)


def _declared(tensor: gs.Tensor, settings: SourceSettings) -> TensorSpec:
    """Return an input's spec as the file declares it."""
    spec, given = spec_of(tensor), settings.inputs.get(tensor.name)
    if tensor.shape is None and given and given.shape:  # The file does not state the rank.
        return spec.model_copy(update={"shape": (None,) * len(given.shape)})
    # Keep a dimension name that shape inference generated, if the profiles refer to it.
    used = settings.dimensions
    pairs = zip(tensor.shape or (), spec.shape, strict=True)
    return spec.model_copy(update={"shape": tuple(a if a in used else b for a, b in pairs)})


def _freeze_inputs(graph: gs.Graph, inputs: Mapping[str, Input]) -> None:
    """Replace each input that has a `value` in the recipe with a constant."""
    tensors = {tensor.name: tensor for tensor in graph.inputs}
    for name, given in inputs.items():
        if name not in tensors:
            raise RecipeError(
                f"the model has no input `{name}`", fix=suggest(name, tensors), key=("inputs", name)
            )
        if given.is_constant:
            graph.inputs = [tensor for tensor in graph.inputs if tensor.name != name]
            Ops(graph, name).replace(
                tensors[name], gs.Constant(f"{name}/value", _array(tensors[name], given))
            )


def _pick_outputs(graph: gs.Graph, wanted: Outputs) -> None:
    """Keep only the `wanted` outputs.

    A list keeps the file's order. A mapping also renames the outputs, and sets their order.
    """
    tensors = {tensor.name: tensor for tensor in graph.outputs}
    for index, name in enumerate(wanted):
        if name not in tensors:
            raise RecipeError(
                f"the model has no output `{name}`",
                fix=suggest(name, tensors),
                key=("outputs", name if isinstance(wanted, dict) else index),
            )
    if isinstance(wanted, dict) and wanted:
        graph.outputs = [_renamed(graph, tensors[old], new) for old, new in wanted.items()]
    elif wanted:
        graph.outputs = [tensor for tensor in graph.outputs if tensor.name in wanted]
    if wanted:
        walk.tidy(graph)


def _renamed(graph: gs.Graph, tensor: gs.Tensor, name: str) -> gs.Tensor:
    if any(name == each.name for each in graph.inputs):
        raise RecipeError(
            f"`{name}` names both an input and an output",
            fix="give the output another name",
            key=("outputs", tensor.name),
        )
    if tensor.inputs:
        tensor.name = name
        return tensor
    # The output is an input or a constant, so it needs a node to carry the new name.
    result = gs.Variable(name, tensor.dtype, tensor.shape)
    graph.nodes.append(gs.Node("Identity", f"{name}/Identity", {}, [tensor], [result]))
    return result


def _array(tensor: gs.Tensor, given: Input) -> Array:
    """Convert an input's `value` to an array. A single number fills the whole shape."""
    spec = spec_of(tensor)
    mismatch = RecipeError(
        f"the model's input is {spec}, which cannot hold {given.value!r:.60}",
        fix="write numbers of that type and shape, or one number and a `shape`",
        key=("inputs", tensor.name, "value"),
    )
    try:
        written = np.array(given.value)
        values = written.astype(spec.dtype)
        shape = given.shape or (spec.shape if walk.is_static(tensor.shape) else values.shape)
        is_scalar = values.size == 1
        values = np.broadcast_to(values.reshape(()) if is_scalar else values, shape).copy()  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError) as error:
        raise mismatch from error
    is_lossless = written.dtype.kind in "biuf" and (
        "float" in spec.dtype or (values == written).all()
    )
    sizes = zip(spec.shape, values.shape, strict=False)
    fits = tensor.shape is None or (
        values.ndim == len(spec.shape) and all(a == b for a, b in sizes if isinstance(a, int))
    )
    if not is_lossless or not fits or given.dtype not in (None, spec.dtype):
        raise mismatch
    return values
