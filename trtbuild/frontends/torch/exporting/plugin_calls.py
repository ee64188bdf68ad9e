"""Finds the Python op behind each plugin node that a `symbolic` function writes into an export.

A plugin has no CPU implementation, so the export check calls that Python op in its place.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any
from unittest import mock

import onnx_graphsurgeon as gs
import torch

from trtbuild.data import Array
from trtbuild.frontends.source import PythonOp
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.arrays import to_numpy, to_torch
from trtbuild.frontends.torch.exporting import OPSET, custom_ops
from trtbuild.graph import walk

_TORCHS_OWN = ("aten::", "onnx::", "prim::", "quantized::")
_TAG = "trtbuild_call"  # This temporary attribute of a plugin node numbers its Python call.


@dataclass(frozen=True)
class _Operand:
    """A placeholder among a Python op's arguments, for the plugin node's input at `position`."""

    position: int
    is_tensor: bool


class _NoMatch(Exception):
    """Raised when an argument of a Python op is neither an input of its node nor a constant."""


@dataclass
class PluginCalls:
    """Collects the Python call behind each plugin node during one TorchScript export."""

    _calls: list[PythonOp] = field(default_factory=list)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as patches:
            symbolics = {kind: kind.symbolic for kind in custom_ops.functions_with_symbolic()}
            for kind, symbolic in symbolics.items():
                tagging = self._tagging(symbolic, kind.apply, schema=None)
                patches.enter_context(mock.patch.object(kind, "symbolic", tagging))
            for name in private.symbolics.all_functions():
                if not name.startswith(_TORCHS_OWN) and (op := _op(name)):
                    group = private.symbolics.get_function_group(name)
                    tagging = self._tagging(group.get(OPSET), op, getattr(op, private.SCHEMA))
                    patches.enter_context(mock.patch.object(group, "get", {OPSET: tagging}.get))
            yield

    def take_from(self, graph: gs.Graph) -> dict[str, PythonOp]:
        """Remove the graph's temporary attributes, and return the Python ops by node name."""
        tagged = [node for node in walk.nodes(graph) if _TAG in node.attrs]
        return {node.name: self._calls[node.attrs.pop(_TAG)] for node in tagged}

    def _tagging(self, symbolic: Any, function: Any, schema: Any) -> Any:
        """Wrap an ONNX `symbolic` function so that it records the Python op behind its plugin node.

        A call is recorded only if it returns exactly the outputs of one plugin node.
        """

        def tagging(g: Any, *args: Any, **attributes: Any) -> Any:
            result = symbolic(g, *args, **attributes)
            results = list(result) if isinstance(result, tuple | list) else [result]
            node = results[0].node() if isinstance(results[0], torch.Value) else None
            if node is None or node.kind().startswith(("onnx::", "prim::")):
                return result
            if results == list(node.outputs()) and not node.hasAttribute(_TAG):
                kinds = [str(a.type) for a in schema.arguments] if schema else repeat("Tensor")
                try:
                    given = list(map(partial(_argument, list(node.inputs())), args, kinds))
                except _NoMatch:
                    return result
                node.i_(_TAG, len(self._calls))
                self._calls.append(partial(_call, function, given, schema))
            return result

        return tagging if symbolic else None


def _op(name: str) -> Any:
    """Return the op that torch has for a name such as `mmcv::nms`, or None."""
    try:
        return pkgutil.resolve_name(f"torch:ops.{name.replace('::', '.')}.default")
    except (AttributeError, ValueError):
        return None


def _argument(inputs: list[Any], value: Any, kind: str) -> Any:
    """Turn an argument of a `symbolic` into a constant or an `_Operand`. `kind` is its type."""
    if not isinstance(value, torch.Value):
        return value
    node = value.node()
    if value in inputs:
        return _Operand(inputs.index(value), is_tensor="Tensor" in kind)
    if node.mustBeNone():
        return None
    if node.kind() == "prim::ListConstruct":
        return [_argument(inputs, each, kind) for each in node.inputs()]
    if node.kind() != "onnx::Constant":
        raise _NoMatch
    if node.kindOf("value") == "s":
        return node.s("value")
    return node.t("value") if "Tensor" in kind else node.t("value").tolist()


def _call(
    function: Callable[..., Any], given: list[Any], schema: Any, operands: Sequence[Array]
) -> list[Array]:
    def filled(each: Any) -> Any:
        if isinstance(each, _Operand):
            values = operands[each.position]
            return to_torch(values).clone() if each.is_tensor else values.tolist()
        return list(map(filled, each)) if type(each) is list else each

    arguments = filled(given)
    names = [each.name for each in schema.arguments if each.kwarg_only] if schema else []
    count = len(arguments) - len(names)
    with torch.no_grad():
        results = function(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))
    return list(map(to_numpy, private.tree_leaves(results)))
