"""Finds a shape inside a profile at which a condition holds, or proves that there is none.

A condition is a sympy expression, like torch's guards. Its symbols are the recipe's dimension
names.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import sympy

from trtbuild.frontends.torch import private
from trtbuild.profiles.optimization import Sizes, corner
from trtbuild.recipe.dim_expressions import names_in, size_at
from trtbuild.recipe.schema.model import Profile

Condition: TypeAlias = Any

_POINTS_AT_ONCE = 1 << 20
_MOST_POINTS = 1 << 26
_BINARY: dict[str, Any] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.divide),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), np.float_power),
}
_UNARY: dict[str, Any] = {
    "Not": np.logical_not,
    "Abs": np.abs,
    "ToFloat": np.float64,
    "RoundToInt": np.round,
    "OpaqueUnaryFn_sqrt": np.sqrt,
    **dict.fromkeys(("floor", "FloorToInt"), np.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), np.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), np.trunc),
}


class TooManyShapes(Exception):
    """Raised when a profile has too many shapes to test a size condition on every one of them."""


def symbol(size: str) -> Any:
    return sympy.Symbol(size, integer=True)


def dimensions(condition: Condition, ranged: Collection[str]) -> list[str]:
    """Return the names of the dimensions that a condition refers to."""
    return sorted({name for each in condition.free_symbols for name in names_in(each.name, ranged)})


def find_shape(condition: Condition, profile: Profile, *, largest: bool = False) -> Sizes | None:
    """Search `profile` for input sizes that satisfy `condition`, such as `height % 32 != 0`.

    Returns None if there are none. The search starts from the smallest sizes, unless `largest` is
    set. Dimensions that the condition does not mention are set to their min.
    """
    names = sorted(dimensions(condition, profile), key=lambda name: -len(_range(profile, name)))
    if not names:
        return corner(profile, "min") if condition else None
    first, *others = (_range(profile, name)[:: -1 if largest else 1] for name in names)
    each = math.prod(map(len, others))
    if len(first) * each > _POINTS_AT_ONCE and _never_holds(condition, profile):
        return None
    count = max(_POINTS_AT_ONCE // each, 1)
    for start in range(0, len(first), count):
        if (start + count) * each > _MOST_POINTS:
            raise TooManyShapes
        ranges = [first[start : start + count], *others]
        grid = np.ix_(*(np.arange(r.start, r.stop, r.step) for r in ranges))
        with np.errstate(all="ignore"):
            holds = evaluate(condition, dict(zip(names, grid, strict=True)))
        if np.any(holds):
            holds = np.broadcast_to(holds, tuple(map(len, ranges)))
            at = np.unravel_index(holds.argmax(), holds.shape)
            return corner(profile, "min") | {
                n: r[i] for n, r, i in zip(names, ranges, at, strict=True)
            }
    return None


def evaluate(expression: Any, sizes: Mapping[str, Any]) -> Any:
    """Evaluate a sympy expression with numpy. `sizes` has a number or an array per dimension."""
    if expression.is_Symbol:
        return size_at(expression.name, sizes)
    if not expression.free_symbols:
        if not expression.is_number:
            return bool(expression)
        return int(expression) if expression.is_Integer else float(expression)
    name = type(expression).__name__
    if name not in _BINARY and name not in _UNARY:  # Fall back to sympy, which is far slower.
        symbols = list(expression.free_symbols)

        def at(*values: Any) -> Any:
            return evaluate(expression.subs(zip(symbols, map(int, values), strict=True)), {})

        return np.vectorize(at, [float])(*(evaluate(each, sizes) for each in symbols))
    operands = [evaluate(each, sizes) for each in expression.args]
    return reduce(_BINARY[name], operands) if name in _BINARY else _UNARY[name](*operands)


def _never_holds(condition: Condition, profile: Profile) -> bool:
    """Return whether interval arithmetic proves the condition false for the whole profile."""
    if not all(each.name in profile for each in condition.free_symbols):
        return False
    spans = {each: profile[each.name] for each in condition.free_symbols}
    ranges = {each: private.ValueRanges(span.min, span.max) for each, span in spans.items()}
    try:
        return private.bound_sympy(condition, ranges).upper is sympy.false
    except Exception:  # torch has no interval arithmetic for some functions.
        return False


def _range(profile: Profile, name: str) -> range:
    return range(profile[name].min, profile[name].max + 1, profile[name].step)
