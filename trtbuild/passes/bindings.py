"""Casts the graph's inputs and outputs to the dtypes that the plan should expose.

The dtypes come from the recipe's `bindings`. An input or output whose dtype the target does not
support gets the nearest supported one.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.errors import RecipeError, suggest
from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes.framework import Context
from trtbuild.recipe.schema.fields import DTYPE_NAMES, dtype_name

_NEAREST_BINDING = {
    "float64": "float32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
    "uint64": "int64",
}


def retype(graph: gs.Graph, context: Context) -> None:
    names = [tensor.name for tensor in (*graph.inputs, *graph.outputs)]
    wanted = {key if key in names else dtype_name(key): to for key, to in context.bindings.items()}
    if key := next((key for key in wanted if key not in (*names, *DTYPE_NAMES)), None):
        raise RecipeError(
            f"`{key}` is neither a dtype nor the name of a model input or output",
            fix=suggest(key, [*names, *DTYPE_NAMES]),
            key=("bindings", key),
        )
    nearest = _NEAREST_BINDING
    if not context.target.has("int64"):
        nearest = nearest | dict.fromkeys(("int64", "uint32", "uint64"), "int32")
    for key, dtype in wanted.items():
        if dtype in nearest:
            raise RecipeError(
                f"{context.target} has no {dtype} bindings",
                fix=f"write {nearest[dtype]} instead",
                key=("bindings", key),
            )
    wanted = nearest | wanted
    graph.inputs = [_retyped(graph, t, wanted, context, is_input=True) for t in graph.inputs]
    graph.outputs = [_retyped(graph, t, wanted, context, is_input=False) for t in graph.outputs]
    walk.tidy(graph)


def _retyped(
    graph: gs.Graph, inner: gs.Variable, wanted: dict[str, str], context: Context, *, is_input: bool
) -> gs.Variable:
    original = str(walk.dtype_of(inner))
    dtype = wanted.get(inner.name, wanted.get(original, original))
    if dtype == original:
        return inner
    outer = gs.Variable(inner.name, np.dtype(dtype), inner.shape)
    inner.name = f"{outer.name}/{original}"
    op = Ops(graph, f"{outer.name}/binding")
    if is_input:
        op.replace(inner, op.cast(outer, original))
    else:
        op.replace(outer, op.cast(inner, dtype))
    context.changes[f"{original} to {dtype}"] += 1
    return outer
