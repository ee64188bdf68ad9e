"""Finds the lowest precision that each output is computed in, which sets its default tolerance.

Only the source model and the recipe count, so a faulty rewrite cannot widen its own tolerance.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.recipe.precision import Precision, lowest

Arithmetic = Mapping[str, Precision]
"""Maps each output's name to the lowest precision that the output is computed in."""

_NARROW_FLOATS = {
    "float8_e4m3fn": Precision.FP8,
    "bfloat16": Precision.BF16,
    "float16": Precision.FP16,
}


def of_source(graph: gs.Graph) -> dict[str, Precision]:
    """Return the lowest precision among the tensors whose values reach each output."""
    found: dict[int, Precision] = {}
    for node in walk.in_order(graph):
        operands = [] if node.op in ("Shape", "Size") else walk.operands(node)
        current = [found.get(id(tensor)) or _of_tensor(tensor) for tensor in operands]
        inner = [each for body in walk.bodies(node) for each in walk.nodes(body)]
        if any(map(_quantizes_to_integers, (node, *inner))):
            current.append(Precision.INT8)
        found |= {id(tensor): lowest(*current, _of_tensor(tensor)) for tensor in node.outputs}
    return {tensor.name: found.get(id(tensor)) or _of_tensor(tensor) for tensor in graph.outputs}


def with_bindings(arithmetic: Arithmetic, bindings: Mapping[str, str]) -> dict[str, Precision]:
    """Return each output's lowest precision, counting the recipe's 16-bit input and output dtypes.

    `arithmetic` maps output names to precisions, and `bindings` maps input and output names to
    dtypes. A 16-bit input affects every float output. A 16-bit output affects only that output.
    """
    narrow = {key: _NARROW_FLOATS[to] for key, to in bindings.items() if to in _NARROW_FLOATS}
    shared = lowered(arithmetic, (each for key, each in narrow.items() if key not in arithmetic))
    return {name: lowest(each, narrow.get(name, Precision.EXACT)) for name, each in shared.items()}


def lowered(arithmetic: Arithmetic, precisions: Iterable[Precision]) -> dict[str, Precision]:
    """Return each output's precision, capped at the lowest of `precisions`.

    An output that is computed only from integers keeps `Precision.EXACT`.
    """
    asked = lowest(*precisions)
    return {
        name: current if current == Precision.EXACT else lowest(current, asked)
        for name, current in arithmetic.items()
    }


def _of_tensor(tensor: gs.Tensor) -> Precision:
    dtype = walk.dtype_of(tensor)
    if not tensor.name or (dtype is not None and not walk.is_float(tensor)):
        return Precision.EXACT
    return _NARROW_FLOATS.get(str(dtype), Precision.FP32)


def _quantizes_to_integers(node: gs.Node) -> bool:
    quantizes = "QuantizeLinear" in node.op or node.op.startswith("DynamicQuantize")
    return quantizes and not walk.is_dtype(node.outputs[0], "float8_e4m3fn")
