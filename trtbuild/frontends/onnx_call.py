"""Applies a recipe's constants and its choice of outputs to an ONNX graph."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.errors import RecipeError, suggest
from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.sizes.shapes import spec_of
from trtbuild.recipe.schema.model import Input, Outputs


def freeze_inputs(graph: gs.Graph, inputs: Mapping[str, Input]) -> None:
    """Each input with a `value` becomes a constant."""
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


def pick_outputs(graph: gs.Graph, wanted: Outputs) -> None:
    """A list keeps the file's order, and a mapping its own."""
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
    result = gs.Variable(name, tensor.dtype, tensor.shape)  # it was an input or a constant
    graph.nodes.append(gs.Node("Identity", f"{name}/Identity", {}, [tensor], [result]))
    return result


def _array(tensor: gs.Tensor, given: Input) -> Array:
    """One number fills a tensor of any fixed shape."""
    spec = spec_of(tensor)
    refusal = RecipeError(
        f"the model's input is {spec}, which cannot hold {given.value!r:.60}",
        fix="write numbers of that type and shape, or one number and a `shape`",
        key=("inputs", tensor.name, "value"),
    )
    try:
        written = np.array(given.value)
        values = written.astype(spec.dtype)
        shape = given.shape or (spec.shape if walk.is_static(tensor.shape) else values.shape)
        is_one = values.size == 1
        values = np.broadcast_to(values.reshape(()) if is_one else values, shape).copy()  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal from error
    is_kept = written.dtype.kind in "biuf" and ("float" in spec.dtype or (values == written).all())
    sizes = zip(spec.shape, values.shape, strict=False)
    fits = tensor.shape is None or (
        values.ndim == len(spec.shape) and all(a == b for a, b in sizes if isinstance(a, int))
    )
    if not is_kept or not fits or given.dtype not in (None, spec.dtype):
        raise refusal
    return values
