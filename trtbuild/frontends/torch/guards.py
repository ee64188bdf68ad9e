"""What torch.export took for granted about the sizes. The ONNX graph keeps no trace of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from trtbuild.frontends.torch import private
from trtbuild.profiles.optimization import Sizes
from trtbuild.profiles.points import Assumption
from trtbuild.records.graph import TensorSpec


def assumptions(program: Any, inputs: Sequence[TensorSpec]) -> list[Assumption]:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    names: dict[str, str] = {}
    environment = None
    for name, spec in zip(program.graph_signature.user_inputs, inputs, strict=True):
        for size, dimension in zip(placeholders[name].meta["val"].shape, spec.shape, strict=True):
            if isinstance(size, torch.SymInt) and isinstance(dimension, str):
                environment = size.node.shape_env
                for symbol in (size.node.expr, getattr(size.node, private.ORIGINAL_SYMBOL)):
                    names.setdefault(str(symbol), dimension)
    if environment is None:
        return []
    asserted = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    found = []
    for condition in dict.fromkeys(each.expr for each in (*environment.guards, *asserted)):
        symbols = {str(symbol) for symbol in condition.free_symbols}
        if symbols and symbols <= names.keys():
            own = {symbol: names[symbol] for symbol in sorted(symbols)}
            code = compile(private.PythonPrinter().doprint(condition), "<guard>", "eval")
            found.append(Assumption(tuple(dict.fromkeys(own.values())), partial(_holds, code, own)))
    return found


def _holds(code: CodeType, names: dict[str, str], sizes: Sizes) -> bool:
    """As torch itself evaluates guards: sympy is a thousand times slower."""
    try:
        return bool(eval(code, SYMPY_INTERP, {s: sizes[name] for s, name in names.items()}))
    except ArithmeticError:
        return False
