"""Implements the Python operators that a tensor cannot overload, for the code of `compiling.py`.

The first argument of each method is the operator's line and column.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trtbuild.frontends.torch.control_flow.python import stand_ins
from trtbuild.frontends.torch.control_flow.sites import Site
from trtbuild.frontends.torch.control_flow.tracing import branches, loops, sequences, values
from trtbuild.frontends.torch.control_flow.tracing.paths import Jump, Paths
from trtbuild.frontends.torch.control_flow.tracing.tracer import Condition

Position = tuple[int, int]
Lazy = Callable[[], Any]

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}
_OPPOSITES = {"NotEq": "Eq", "IsNot": "Is", "NotIn": "In"}
_SPELLINGS = {"Mult": "mul", "Div": "truediv", "MatMult": "matmul"}


class Operators:
    def __init__(self, paths: Paths, statement: Site) -> None:
        self._paths, self._tracer = paths, paths.tracer
        self.statement = statement
        """The statement that is running."""

    def truth(self, at: Position, value: Any) -> Condition:
        return self._tracer.truth(value, self._site(at, "test"))

    def negate(self, at: Position, condition: Condition) -> Condition:
        return branches.negated(condition)

    def all_of(self, at: Position, *conditions: Lazy) -> Condition:
        """Compute `a and b`, for its truth alone."""
        result: Condition = True
        for compute in conditions:
            if result is False:
                break
            if result is True:
                result = compute()
                continue
            with branches.side(self._tracer, self._site(at, "condition"), result):
                condition = compute()
            result = branches.both(self._tracer, result, condition)
        return result

    def any_of(self, at: Position, *conditions: Lazy) -> Condition:
        opposites = (partial(lambda compute: branches.negated(compute()), c) for c in conditions)
        return branches.negated(self.all_of(at, *opposites))

    def and_(self, at: Position, left: Any, right: Lazy) -> Any:
        return self._either(self._site(at, "and"), left, right, keeps_left=False)

    def or_(self, at: Position, left: Any, right: Lazy) -> Any:
        return self._either(self._site(at, "or"), left, right, keeps_left=True)

    def choose(self, at: Position, condition: Condition, one: Lazy, other: Lazy) -> Any:
        site = self._site(at, "if")
        self._tracer.note_branch(site, condition)
        if isinstance(condition, bool):
            return one() if condition else other()
        return branches.chosen(self._tracer, site, condition, one, other)

    def compare(self, at: Position, left: Any, names: list[str], rights: list[Lazy]) -> Any:
        """Compute a comparison, or a chain such as `0 < x < 1`."""
        right = rights[0]()
        result = self._compared(at, names[0], left, right)
        if len(names) == 1:
            return result
        return self.and_(at, result, lambda: self.compare(at, right, names[1:], rights[1:]))

    def assign(self, at: Position, name: str, value: Any) -> Any:
        self._paths.scope[name] = value
        return value

    def update(self, at: Position, old: Any, name: str, operand: Any) -> Any:
        """Compute the new value of a variable for `+=` and the like."""
        name = _SPELLINGS.get(name, name.removeprefix("Bit").lower())
        # A tensor with no axes may stand for a Python number, which `+=` does not change in place.
        is_number = torch.is_tensor(old) and not old.dim()
        is_new = is_number or (sequences.is_dynamic(operand) and isinstance(old, list | tuple))
        return getattr(operator, f"__{name}__" if is_new else f"__i{name}__")(old, operand)

    def item(self, at: Position, owner: Any) -> Any:
        if not torch.is_tensor(owner):
            return owner.item()
        number = self._tracer.constant(owner)
        return stand_ins.number(owner) if number is None else number

    def stand_in(self, at: Position, name: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            tensors = list(filter(torch.is_tensor, args))
            if tensors and all(self._tracer.constant(each) is not None for each in tensors):
                return function(*args, **kwargs)
            result = stand_ins.call(name, args, kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result

        return call

    def comprehend(self, at: Position, items: Any, over: Callable[[Any], Any]) -> Any:
        """Compute a comprehension. `over(items)` does so for items that Python can iterate over."""
        site = self._site(at, "for")
        if not sequences.is_dynamic(items):
            if isinstance(items, range | list | tuple | torch.Tensor):
                self._tracer.note_trips(site, len(items), is_new=True)
            return over(items)
        scope, name = self._paths.scope, f"<the list at column {at[1]}>"

        def trip(item: Any) -> Jump:
            made = over([item])
            scope[name] = scope[name] + (made if isinstance(made, list) else list(made))
            return Jump.NEXT

        scope[name] = []
        loops.trace(self._paths, loops.Loop(site, trip, sequences.steps_of(items)))
        result = scope[name]
        del scope[name]
        return result

    def _either(self, site: Site, left: Any, right: Lazy, *, keeps_left: bool) -> Any:
        """Return `left` if its truth is `keeps_left`, and else the right operand."""
        condition = self._tracer.truth(left, site)
        condition = condition if keeps_left else branches.negated(condition)
        if isinstance(condition, bool):
            return left if condition else right()
        return branches.chosen(self._tracer, site, condition, lambda: left, right)

    def _compared(self, at: Position, name: str, left: Any, right: Any) -> Any:
        # A test such as `t == 0` has one answer in the trips that follow the first.
        if name not in ("Is", "IsNot", "In", "NotIn"):
            signs = self._tracer.indexer.signs(left, right)
            if len(answers := {_COMPARISONS[name](sign, 0) for sign in signs}) == 1:
                return answers.pop()
        condition = self._looking_inside(at, _OPPOSITES.get(name, name), left, right)
        if condition is None:
            return _COMPARISONS[name](left, right)
        return branches.negated(condition) if name in _OPPOSITES else condition

    def _looking_inside(self, at: Position, name: str, left: Any, right: Any) -> Condition | None:
        """Compute a comparison for which Python would ask a traced value for its truth."""

        def equalities(pairs: Sequence[Sequence[Any]]) -> Iterator[Lazy]:
            return (partial(lambda a, b: self.truth(at, a == b), *pair) for pair in pairs)

        if name == "Is" and isinstance(right, bool) and _is_traced(left):
            is_flag = values.dtype_of(left) == torch.bool and not getattr(left, "ndim", 0)
            return self.truth(at, left == right) if is_flag else None
        if name == "In" and torch.is_tensor(right):
            return self.truth(at, (right == left).any())
        if name == "In" and _is_traced(left) and isinstance(right, list | tuple | set | range):
            return self.any_of(at, *equalities([(left, each) for each in right]))
        are_sequences = any(isinstance(left, k) and isinstance(right, k) for k in (list, tuple))
        if name == "Eq" and are_sequences and any(map(_is_traced, (*left, *right))):
            pairs = list(zip(left, right, strict=False))
            return len(left) == len(right) and self.all_of(at, *equalities(pairs))
        return None

    def _site(self, at: Position, keyword: str) -> Site:
        return replace(self.statement, keyword=keyword, position=at)


def _is_traced(value: Any) -> bool:
    return torch.is_tensor(value) or sequences.is_symbolic(value)
