"""Parses and evaluates the sizes in a shape: numbers, names, or arithmetic such as `past + new`.

If a profile defines a dimension such as `seq-len`, that string is a name and not a subtraction.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_SYNTAX = (ast.BinOp, ast.Name, ast.Load, *_OPERATORS)
_MAX_LENGTH = 200  # characters


def names_in(size: int | str | None, ranged: Collection[str]) -> list[str]:
    """Return the dimension names in one size of a shape: `past + new` gives `past` and `new`.

    `ranged` holds the names that the profiles define, which are never parsed as arithmetic.
    """
    if not isinstance(size, str):
        return []
    formula = None if size in ranged else _parsed(size)
    nodes = [node for node in ast.walk(formula) if isinstance(node, ast.Name)] if formula else []
    names = list(dict.fromkeys(node.id for node in sorted(nodes, key=lambda n: n.col_offset)))
    is_hyphenated = re.fullmatch(r"[\w-]+", size) and not all(name in ranged for name in names)
    return names if names and not is_hyphenated else [size]


def exact_size(size: int | str, sizes: Mapping[str, Any]) -> Any:
    """Evaluate a size such as `height / 2` for the dimension sizes `sizes`, without rounding.

    The values in `sizes` may be arrays, which broadcast.
    """
    if not isinstance(size, str):
        return size
    formula = None if size in sizes else _parsed(size)
    return _evaluate(formula, sizes) if formula else sizes[size]


def size_at(size: int | str, sizes: Mapping[str, Any]) -> Any:
    """Evaluate a size such as `past + new` for the given dimension sizes, rounded to an int."""
    exact = exact_size(size, sizes)
    return exact.round().astype(int) if hasattr(exact, "round") else round(exact)


@lru_cache(maxsize=4096)
def _parsed(text: str) -> ast.expr | None:
    """Return the syntax tree of an integer arithmetic expression, or None for any other text."""
    try:
        formula = ast.parse(text[:_MAX_LENGTH].strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None
    is_arithmetic = all(
        type(node.value) is int if isinstance(node, ast.Constant) else isinstance(node, _SYNTAX)
        for node in ast.walk(formula)
    )
    return formula if is_arithmetic and len(text) <= _MAX_LENGTH else None


def _evaluate(node: Any, sizes: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left, sizes), _evaluate(node.right, sizes))
    return sizes[node.id] if isinstance(node, ast.Name) else node.value
