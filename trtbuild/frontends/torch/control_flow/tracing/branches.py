"""Traces both sides of a branch, and merges the values that they compute."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from trtbuild.errors import first_line
from trtbuild.frontends.torch.calling.arrays import dtype_name
from trtbuild.frontends.torch.control_flow.sites import Site, Unconvertible
from trtbuild.frontends.torch.control_flow.tracing import markers, values
from trtbuild.frontends.torch.control_flow.tracing.tracer import Condition, Region, Tracer
from trtbuild.frontends.torch.control_flow.tracing.values import ABSENT, Snapshot, Unusable


def negated(condition: Condition) -> Condition:
    if torch.is_tensor(condition):
        return condition.logical_not()
    return not condition if isinstance(condition, bool) else torch.sym_not(condition)


def both(tracer: Tracer, one: Condition, other: Condition) -> Condition:
    if isinstance(one, bool) or isinstance(other, bool):
        known, rest = (one, other) if isinstance(one, bool) else (other, one)
        return rest if known else False
    if torch.is_tensor(one) or torch.is_tensor(other):
        return tracer.as_tensor(one).logical_and(tracer.as_tensor(other))
    return tracer.sizes.decide(one & other)


def either(tracer: Tracer, one: Condition, other: Condition) -> Condition:
    return negated(both(tracer, negated(one), negated(other)))


@contextmanager
def side(tracer: Tracer, site: Site, condition: Condition) -> Iterator[Region]:
    """Trace the block as one side of a branch, which the example input may not take."""
    with tracer.region(site, condition) as region:
        try:
            yield region
        except Exception as error:  # The model's code may raise anything.
            raise Unconvertible(
                site,
                f"a plan holds all the code of this `{site.keyword}`, and tracing it fails with "
                f"{type(error).__name__}: {first_line(error)}",
                "make the code valid for every input, also where the condition does not hold",
            ) from error


def chosen(
    tracer: Tracer, site: Site, condition: Condition, one: Callable[[], Any], other: Any
) -> Any:
    """Trace `one() if condition else other()`."""
    merger, results = Merger(tracer, site, condition), []
    for holds, compute in ((condition, one), (negated(condition), other)):
        with side(tracer, site, holds):
            results.append(values.snapshot(compute()))
    merged = merger.merge(results[0], results[1], "the result")
    for each in values.leaves(merged):
        if isinstance(each, Unusable):
            raise each.error
    return values.restore(merged)


class ChosenFunction:
    """Stands for one of two layers or functions, as in `layer = a if test else b`."""

    __slots__ = ("choose", "sides")  # This hides the tracer from the search for side effects.

    def __init__(self, tracer: Tracer, site: Site, condition: Condition, *sides: Any) -> None:
        self.choose, self.sides = partial(chosen, tracer, site, condition), sides

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.choose(*(partial(each, *args, **kwargs) for each in self.sides))


class Merger:
    """Merges the values of the two sides of one branch. Create it before they are traced."""

    def __init__(self, tracer: Tracer, site: Site, condition: Condition) -> None:
        self._tracer, self._site, self._condition = tracer, site, condition
        self._is_on_sizes = isinstance(condition, torch.SymBool)
        self._test = tracer.as_tensor(condition)
        self._region = tracer.mark(site, on_sizes=self._is_on_sizes)
        self._since = tracer.clock
        self._merged: dict[tuple[int, int], tuple[Any, ...]] = {}

    def variables(self, one: Snapshot | None, other: Snapshot | None) -> Snapshot:
        """Merge the variables of two sides. None stands for a side that does not get this far."""
        first, second = (each.items if each else {} for each in (one, other))
        template = one or other
        assert template
        return template.with_items(
            {
                name: self.merge(first.get(name, ABSENT), second.get(name, ABSENT), label(name))
                for name in first | second
            }
        )

    def condition(self, one: Condition, other: Condition) -> Condition:
        if isinstance(one, bool) and isinstance(other, bool):
            return one if one == other else self._condition if one else negated(self._condition)
        if self._is_on_sizes and not (torch.is_tensor(one) or torch.is_tensor(other)):
            tracer, test = self._tracer, self._condition
            return either(tracer, both(tracer, test, one), both(tracer, negated(test), other))
        as_tensor = self._tracer.as_tensor
        return self._tensors(as_tensor(one), as_tensor(other), "the condition")

    def merge(self, one: Any, other: Any, name: str) -> Any:
        """Return a snapshot that is `one` if the condition holds, and else `other`."""
        if one is ABSENT or other is ABSENT:
            return self._one_sided(one, other)
        if values.are_alike(one, other):
            items = {key: self.merge(one.items[key], other.items[key], name) for key in one.items}
            return one.with_items(items, other)
        if values.are_same(one, other) or isinstance(one, Unusable):
            return one
        if isinstance(other, Unusable):
            return other
        if callable(one) and callable(other):
            return ChosenFunction(self._tracer, self._site, self._condition, one, other)
        if not (values.is_numeric(one) and values.is_numeric(other)):
            return self._unlike(one, other, name)
        if all(isinstance(each, bool | torch.SymBool) for each in (one, other)):
            return self.condition(one, other)
        if self._is_on_sizes and all(isinstance(n, int | torch.SymInt) for n in (one, other)):
            return self._tracer.sizes.select(self._condition, one, other)
        as_tensor = self._tracer.as_tensor
        return self._tensors(as_tensor(one, like=other), as_tensor(other, like=one), name)

    def _one_sided(self, one: Any, other: Any) -> Any:
        """Pass on a value that only one side has. Python would not read it after the other side.

        A tensor gets zeros for the other side, so that an If can skip the code that computes it.
        """

        def filled(value: Any) -> Any:
            is_array = torch.is_tensor(value) and value.dim()
            if self._is_on_sizes or not (is_array and self._tracer.is_newer(value, self._since)):
                return value
            zeros = torch.zeros(value.shape, dtype=value.dtype)
            return self._tensors(*((zeros, value) if one is ABSENT else (value, zeros)), "", value)

        return values.map_leaves(filled, other if one is ABSENT else one)

    def _tensors(self, one: Any, other: Any, name: str, only: Any = None) -> Any:
        key = (id(one), id(other)) if only is None else (id(only), 0)
        if key not in self._merged:  # Two names for one tensor stay names for one tensor.
            self._merged[key] = self._new_tensor(one, other, name), one, other
        return self._merged[key][0]

    def _new_tensor(self, one: Any, other: Any, name: str) -> Any:
        sizes = self._tracer.sizes
        if one.dtype != other.dtype and one.dim() == other.dim() == 0:
            dtype = torch.promote_types(one.dtype, other.dtype)
            one, other = one.to(dtype), other.to(dtype)
        if one.dtype != other.dtype or one.dim() != other.dim():
            return self._unlike(one, other, name)
        if self._is_on_sizes:
            pairs = zip(one.shape, other.shape, strict=True)
            shape = [sizes.select(self._condition, *pair) for pair in pairs]
        elif sizes.have_same_shape(one, other):
            shape = one.shape
        else:
            return self._unlike(one, other, name)
        return markers.merge(self._region, self._test, one, other, shape)

    def _unlike(self, one: Any, other: Any, name: str) -> Any:
        first, second = (describe(self._tracer, each) for each in (one, other))
        what = "rank" if self._is_on_sizes else "shape"
        limit = f"needs the same {what} and dtype on both"
        fix = f"give both sides tensors of one {what} and dtype, such as by padding or with zeros"
        if not any(values.is_numeric(each) or isinstance(each, Snapshot) for each in (one, other)):
            limit = "can choose only between tensors or numbers"
            fix = "move the code that uses this value into the two sides"
        error = Unconvertible(
            self._site,
            f"{name} is {first} on one side of this `{self._site.keyword}` and {second} on the "
            f"other, but a plan {limit}",
            fix,
        )
        return unusable(error, one)


def unusable(error: Unconvertible, saved: Any) -> Any:
    """Return what takes the place of a value that a plan cannot hold."""
    if isinstance(saved, Snapshot) and isinstance(saved.container, list) and not saved.is_copy:
        return saved.with_items({0: Unusable(error)})  # The caller may hold this list too.
    return Unusable(error)


def label(variable: str) -> str:
    """Return how an error refers to a variable. Internal ones have names like `<the result>`."""
    return variable.strip("<>") if variable.startswith("<") else f"`{variable}`"


def describe(tracer: Tracer, saved: Any) -> str:
    if torch.is_tensor(saved):
        return f"{dtype_name(saved)}{tracer.sizes.show(saved.shape)}"
    if isinstance(saved, Snapshot):
        kind = "list" if isinstance(saved.container, list) else type(saved.container).__name__
        return f"a {kind} of {len(saved.items)}"
    return repr(saved) if saved is None or isinstance(saved, str) else f"a {type(saved).__name__}"
