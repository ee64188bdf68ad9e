"""Decides conditions on dynamic sizes from the profiles, and turns the others into arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.guards import assumptions
from trtbuild.frontends.torch.guards.conditions import TooManyShapes, find_shape
from trtbuild.frontends.torch.guards.size_decisions import SizeTrace
from trtbuild.profiles.optimization import describe
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec


def expression(value: Any) -> Any:
    """Return a size, or a condition on sizes, as a sympy expression."""
    return value.node.expr if hasattr(value, "node") else sympy.sympify(value)


class DynamicSizes:
    """Knows which sizes the inputs of one trace can have."""

    def __init__(
        self, inputs: Sequence[TensorSpec], tensors: Sequence[Any], profiles: Sequence[Profile]
    ) -> None:
        self._trace, self._profiles = SizeTrace(inputs), profiles or [{}]
        self._trace.start(tensors)
        sizes = (size for each in tensors for size in each.shape if isinstance(size, torch.SymInt))
        self._symbols = {getattr(size.node, private.ORIGINAL_SYMBOL): size for size in sizes}
        self.given: list[Any] = []
        """The conditions on sizes under which the code that is being traced runs."""

    def can_hold(self, condition: Any) -> bool:
        """Return False if no shape in the profiles both reaches this line and meets `condition`."""
        return self.example(condition) is not None

    def example(self, condition: Any) -> str | None:
        """Describe a shape that meets the condition. Return None if none does, or "" if unknown."""
        condition = sympy.And(expression(condition), *self.given)
        if (named := self._trace.with_recipe_names(condition)) is None:
            return ""
        try:
            shapes = (find_shape(named, profile) for profile in self._profiles)
            return next((describe(each) for each in shapes if each is not None), None)
        except TooManyShapes:
            return ""

    def decide(self, condition: Any) -> Any:
        """Return the condition as a bool if it has one value throughout, and else as it is."""
        if not self.can_hold(condition):
            return False
        return condition if self.can_hold(sympy.Not(expression(condition))) else True

    def are_equal(self, one: Any, other: Any, given: Any = True) -> bool:
        """Return whether two sizes are equal at every shape where `given` holds."""
        differ = sympy.Ne(expression(one), expression(other))
        return not self.can_hold(sympy.And(differ, expression(given)))

    def have_same_shape(self, one: Any, other: Any) -> bool:
        return one.dim() == other.dim() and all(map(self.are_equal, one.shape, other.shape))

    def follows_inputs(self, value: Any) -> bool:
        """Return whether the inputs' shapes alone decide a symbolic value."""
        return bool(expression(value).free_symbols <= self._symbols.keys())

    def varies(self, size: Any) -> bool:
        if not isinstance(size, torch.SymInt):
            return False
        return size.node.hint is None or not self.are_equal(size, size.node.hint)

    def have_checked(self, condition: Any) -> None:
        """Have the export checked at a shape that meets the condition, and at one that does not."""
        for side in (expression(condition), sympy.Not(expression(condition))):
            assumptions.assume(sympy.Not(sympy.And(side, *self.given)))

    def select(self, condition: Any, one: Any, other: Any) -> Any:
        """Return a size that is `one` if the condition holds, and else `other`."""
        if self.are_equal(one, other, given=condition):
            return other
        if self.are_equal(one, other, given=sympy.Not(expression(condition))):
            return one
        return other + (one - other) * self.indicator(expression(condition))

    def indicator(self, condition: Any) -> Any:
        """Return a size that is 1 where a sympy condition holds, and 0 elsewhere.

        torch can export arithmetic on sizes, but not a choice between two.
        """
        if isinstance(condition, sympy.Not):
            return 1 - self.indicator(condition.args[0])
        if isinstance(condition, sympy.And | sympy.Or):
            join = torch.sym_min if isinstance(condition, sympy.And) else torch.sym_max
            return reduce(join, map(self.indicator, condition.args))
        left, right = (self._value(each) for each in condition.args)
        if isinstance(condition, sympy.Eq | sympy.Ne):
            differ = _is_positive(torch.sym_max(left - right, right - left))
            return differ if isinstance(condition, sympy.Ne) else 1 - differ
        if isinstance(condition, sympy.Gt | sympy.Ge):
            left, right = right, left
        is_strict = isinstance(condition, sympy.Gt | sympy.Lt)
        return _is_positive(right - left) if is_strict else 1 - _is_positive(left - right)

    def show(self, shape: Sequence[Any]) -> str:
        """Format a shape with the names of the recipe, as in `[batch, 4]`."""
        named = (self._trace.with_recipe_names(expression(size)) for size in shape)
        return f"[{', '.join('?' if each is None else str(each) for each in named)}]"

    def _value(self, size: Any) -> Any:
        """Compute a sympy expression again from the sizes of the inputs, for the trace to see."""
        if size.is_number:
            return int(size) if size.is_Integer else float(size)
        if size.is_Symbol:
            return self._symbols[size]
        operands = [self._value(each) for each in size.args]
        function = _FUNCTIONS[type(size).__name__]
        return reduce(function, operands) if len(operands) > 1 else function(*operands)


def _is_positive(number: Any) -> Any:
    whole = number.__ceil__() if isinstance(number, torch.SymFloat | float) else number
    return torch.sym_min(1, torch.sym_max(0, whole))


_FUNCTIONS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Abs": abs,
    "ToFloat": torch.sym_float,
    "TruncToInt": torch.sym_int,
    "RoundToInt": round,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    "FloorToInt": operator.methodcaller("__floor__"),
    "CeilToInt": operator.methodcaller("__ceil__"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
}
