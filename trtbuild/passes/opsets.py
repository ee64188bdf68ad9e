"""Converts a graph to an opset that the rewrite rules can emit and that the target supports.

ONNX's version converter does the upgrades. It lacks most downgrades, so those are written here.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtbuild.errors import ModelError, listed
from trtbuild.graph import schemas, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.io import skeleton
from trtbuild.graph.origins import describe
from trtbuild.graph.sizes import shapes
from trtbuild.passes import experimental_ops
from trtbuild.passes.framework import (
    OLDEST_OPSET,
    Context,
    Replacement,
    require_constant,
    rewriting,
    rule,
    upgrade_opset,
)

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare".split()


def raise_opset(graph: gs.Graph, context: Context) -> None:
    if (old := graph.opset) < OLDEST_OPSET and upgrade_opset(graph, context, OLDEST_OPSET):
        context.changes[f"opset {old} to {OLDEST_OPSET}"] += 1
        experimental_ops.replace(graph, context)


def lower_opset(graph: gs.Graph, context: Context) -> None:
    old, new = graph.opset, context.target.newest_opset
    if old <= new:
        return
    draft = skeleton.copy(graph)
    shapes.infer(draft)
    for scope in walk.graphs(draft):
        scope.opset = new
    for node in walk.nodes(draft):
        _drop_new_attributes(node, old, new)
    if new < 18:
        rewriting(axes_as_an_attribute, split_by_sizes, pad_on_every_axis)(draft, context)
    invalid = {
        describe(node, context.origins): reason
        for node in walk.nodes(draft)
        if (reason := _why_invalid(node, new))
    }
    if not invalid:
        skeleton.overwrite(graph, draft)
        context.changes[f"opset {old} to {new}"] += 1
    elif context.target.since(10):  # These parsers accept any opset, and check node by node.
        context.declined |= invalid
    else:
        lines = (f"  {node}: {context.declined.get(node, why)}" for node, why in invalid.items())
        raise ModelError(
            "\n".join([f"{context.target} reads opset {new} at most", *lines]),
            fix="replace these ops in the model, or choose a newer target",
            key=("target",),
        )


def _drop_new_attributes(node: gs.Node, old: int, new: int) -> None:
    """Prepare a node for a downgrade from opset `old` to the lower opset `new`.

    Attributes that opset `new` lacks are removed, provided that they have their default values.
    """
    if node.domain or not onnx.defs.has(node.op, new):
        return
    defaults = onnx.defs.get_schema(node.op, old).attributes
    for name in node.attrs.keys() - onnx.defs.get_schema(node.op, new).attributes.keys():
        value: Any = node.attrs[name]
        default = onnx.helper.get_attribute_value(defaults[name].default_value)
        if name == "dilations":
            default = [1] * len(value)
        if value == (default.decode() if isinstance(default, bytes) else default):
            del node.attrs[name]
    is_renamed = node.op == "GridSample" and new < 20 <= old
    if is_renamed and node.attrs.get("mode") in ("linear", "cubic"):
        node.attrs["mode"] = "bi" + node.attrs["mode"]


@rule(*(f"Reduce{name}" for name in _REDUCTIONS))
def axes_as_an_attribute(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if len(node.inputs) == 1 and "noop_with_empty_axes" not in node.attrs:
        return None
    given = walk.optional(node, 1)
    axes = [] if given is None else require_constant(given, "list of axes")
    if not axes and node.attrs.get("noop_with_empty_axes"):  # Reduce a new axis of size 1 instead.
        return op.node(node.op, op.Unsqueeze(node.inputs[0], [0]), axes=[0], keepdims=0)
    return op.clone(node, node.inputs[0], axes=axes or None, noop_with_empty_axes=None)


@rule("Split")
def split_by_sizes(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if (count := node.attrs.get("num_outputs")) is None:
        return None
    total = op.size(node.inputs[0], node.attrs.get("axis", 0))
    part = op.Div(op.Add(total, count - 1), count)
    sizes = op.clamp(op.Sub(total, op.Mul(part, np.arange(count))), 0, part)
    return op.clone(node, node.inputs[0], sizes, num_outputs=None)


@rule("Pad")
def pad_on_every_axis(node: gs.Node, op: Formula, context: Context) -> Replacement:
    if len(node.inputs) < 4:
        return None
    data, pads, value, axes = node.inputs
    if not axes.name:
        return op.clone(node, data, pads, value)
    rank = context.rank(data)
    listed_axes = [axis % rank for axis in require_constant(axes, "list of axes")]
    places = np.full((2, rank), 2 * len(listed_axes))  # Other axes get the appended zero.
    places[:, listed_axes] = np.arange(2 * len(listed_axes)).reshape(2, -1)
    return op.clone(node, data, op.Gather(op.shape(pads, 0), places.ravel()), value)


def _why_invalid(node: gs.Node, version: int) -> str | None:
    """Return the reason why a node is invalid in this opset, or None if it is valid."""
    if node.domain or not onnx.defs.has(node.op):
        return None
    if (slots := schemas.slots(node, version)) is None:
        return f"opset {version} has no such op"
    schema = onnx.defs.get_schema(node.op, version)
    if extra := node.attrs.keys() - schema.attributes.keys():
        return f"the op has no attribute {listed(sorted(extra))} in opset {version}"
    if len(node.inputs) > schema.max_input or node.attrs.get("mode") == "wrap":
        return f"opset {version} lacks this form of the op"
    for tensor, slot in zip((*node.inputs, *node.outputs), (*slots[0], *slots[1]), strict=True):
        if (dtype := walk.dtype_of(tensor)) is not None and not slot.takes(dtype):
            return f"the op does not accept {dtype} in opset {version}"
    return None
