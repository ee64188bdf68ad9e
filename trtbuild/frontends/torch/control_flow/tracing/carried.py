"""Works out which of a function's values a loop changes, by comparing them before and after a trip.

The result is a template: a snapshot of the variables in which each such value is replaced by a
`Carried`, a `Collected`, a `Concatenated` or an `Overwritten`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from trtbuild.frontends.torch.control_flow.sites import Site, Unconvertible
from trtbuild.frontends.torch.control_flow.tracing import branches, sequences, values
from trtbuild.frontends.torch.control_flow.tracing.growing import Concatenated
from trtbuild.frontends.torch.control_flow.tracing.sequences import DynamicList, Earlier, Rows
from trtbuild.frontends.torch.control_flow.tracing.tracer import Tracer
from trtbuild.frontends.torch.control_flow.tracing.values import ABSENT, Snapshot, Unusable

_CONSTANTS = (type(None), str, range, torch.dtype, torch.device, torch.nn.Module, *values.NUMBERS)


@dataclass(eq=False)
class Carried:
    """Describes a loop-carried tensor, which one trip hands to the next."""

    initial: Any
    number: Any = ABSENT
    """The Python number that `initial` was made from, if any."""
    start: Any = None
    end: Any = None
    result: Any = None


@dataclass(eq=False)
class Collected:
    """Describes a list to which each trip adds the same number of tensors."""

    before: Snapshot
    is_in_place: bool
    """Whether the list itself grows, as with `append`, or is replaced by a longer list."""
    last: Carried | None
    """The list's last item, if a trip can read it."""
    at_front: bool = False
    earlier: Earlier | None = None
    growing: DynamicList = field(default_factory=DynamicList)
    added: list[Any] = field(default_factory=list)
    result: Any = None

    def start(self) -> None:
        self.earlier = Earlier(self.last.start.clone() if self.last else ABSENT)
        self.growing = DynamicList([self.earlier])

    def finish(self, stacked: Any) -> None:
        """Set the result from the rows of all trips, which have an axis for the trips."""
        rows = stacked.flip(0) if self.at_front else stacked
        new = [Rows(rows if self.adds_one else rows.flatten(0, 1))]
        old = [values.restore(each) for each in self.before.items.values()]
        self._set_result([*new, *old] if self.at_front else [*old, *new])

    def give_up(self, error: Unconvertible) -> None:
        self._set_result([Unusable(error)])
        self.result = Unusable(error)

    def _set_result(self, parts: list[Any]) -> None:
        self.result = DynamicList(parts)
        if self.is_in_place:  # The function's caller may hold this list too.
            list.__setitem__(self.before.container, slice(None), parts)

    @property
    def adds_one(self) -> bool:
        return len(self.added) == 1 and torch.is_tensor(self.added[0])

    @property
    def row(self) -> Any:
        return self.added[0] if self.adds_one else sequences.stacked(self.added)


@dataclass(eq=False)
class Overwritten:
    """Marks a value whose type or shape the first trip changes, so no trip may read the old one."""

    error: Unconvertible
    template: Any


Growing = Collected | Concatenated
"""The kinds of value to which each trip adds a `row`."""


class Template:
    """Holds a function's variables, with a description of each one that the loop changes."""

    def __init__(self, tracer: Tracer, site: Site, variables: Snapshot, *, runs: bool) -> None:
        """`runs` says whether the loop is sure to make at least one trip."""
        self._tracer, self._site, self._runs = tracer, site, runs
        self._variables = variables
        self._lists: dict[int, Collected] = {}
        self._has_changed = False

    def parts(self, kind: Any) -> list[Any]:
        """Return each `Carried`, or each `Growing` value, once."""
        return list(dict.fromkeys(p for p in _parts(self._variables) if isinstance(p, kind)))

    def at_start(self) -> Snapshot:
        """Return the variables for a trip, once each `Carried` has its `start`."""
        for each in self.parts(Growing):
            each.start()

        def started(part: Any) -> Any:
            if isinstance(part, Carried):
                return part.start.clone()  # The trip may change it in place.
            if isinstance(part, Growing):
                return part.growing
            return Unusable(part.error) if isinstance(part, Overwritten) else part

        return values.map_leaves(started, self._variables)

    def at_end(self) -> Snapshot:
        """Return the variables after the loop, once each part has its `result`."""

        def ended(part: Any) -> Any:
            if isinstance(part, Overwritten):
                return values.map_leaves(ended, part.template)
            return part.result if isinstance(part, Carried | Growing) else part

        return values.map_leaves(ended, self._variables)

    def fits(self, after: Snapshot) -> bool:
        """Return whether the template covers all that a trip did. If not, extend it."""
        self._has_changed, before = False, self._variables.items
        items = {
            name: self._widened(before.get(name, ABSENT), end, branches.label(name))
            for name, end in after.items.items()
        }
        self._variables = self._variables.with_items(before | items)
        return not self._has_changed

    def _widened(self, part: Any, end: Any, name: str) -> Any:
        if _is_unusable(part):
            return part
        if isinstance(part, Overwritten):
            template = self._widened(part.template, end, name)
            is_stable = not any(isinstance(each, Overwritten) for each in _parts(template))
            return Overwritten(part.error, template) if is_stable else Unusable(part.error)
        if values.are_alike(part, end):
            items = {k: self._widened(part.items[k], end.items[k], name) for k in part.items}
            return part.with_items(items, end)
        if values.are_same(part, end) or self._follows(part, end):
            return part
        self._has_changed = True
        if part is ABSENT:
            return self._new(end, name)
        if problems := [each for each in values.leaves(end) if isinstance(each, Unusable)]:
            return branches.unusable(problems[0].error, part)
        return (
            self._carried(part, end)
            or self._collected(part, end)
            or self._concatenated(part, end, name)
            or self._new_kind(part, end, name)
        )

    def _follows(self, part: Any, end: Any) -> bool:
        """If `end` is a valid next value of a part, record it there and return True."""
        if isinstance(part, Carried) and values.is_numeric(end):
            part.end = self._tracer.as_tensor(end, like=part.initial)
            if part.end.dtype != part.initial.dtype and part.number is not ABSENT:
                is_narrower = torch.can_cast(part.end.dtype, part.initial.dtype)
                part.end = part.end.to(part.initial.dtype) if is_narrower else part.end
            return self._is_like(part.initial, part.end)
        if isinstance(part, Collected) and _is_sequence(end):
            items = [values.restore(each) for each in end.items.values()]
            part.at_front = bool(items) and items[-1] is part.earlier
            if not items or items.pop(-1 if part.at_front else 0) is not part.earlier:
                return False
            part.added = self._as_tensors(items)
            if part.last and part.added:
                part.last.end = DynamicList(part.added)[-1]
            return bool(part.added)
        return isinstance(part, Concatenated) and part.follows(end)

    def _carried(self, part: Any, end: Any) -> Carried | None:
        number = part.number if isinstance(part, Carried) else part
        if not (values.is_numeric(number) and values.is_numeric(end)):
            return None
        if not torch.is_tensor(number):
            return Carried(self._tracer.as_tensor(number, like=end), number)
        return Carried(number) if self._is_like(number, values.as_tensor(end, number)) else None

    def _collected(self, part: Any, end: Any) -> Collected | None:
        if not (_is_sequence(part) and _is_sequence(end)) or any(
            isinstance(each, Carried | Growing) for each in _parts(part)
        ):
            return None
        old, new = list(part.items.values()), list(end.items.values())
        at_front = not all(map(values.are_same, old, new))
        kept, added = (
            (new[::-1], new[: len(new) - len(old)]) if at_front else (new, new[len(old) :])
        )
        is_kept = all(map(values.are_same, old[::-1] if at_front else old, kept))
        rows = self._as_tensors([values.restore(each) for each in added])
        if not is_kept or len(new) <= len(old) or not rows:
            return None
        last = None if at_front or not old else values.restore(old[-1])
        last = last.last if isinstance(last, Earlier) else last
        is_readable = torch.is_tensor(last) and self._is_like(last, DynamicList(rows)[-1])
        is_in_place = end.container is part.container
        made = Collected(part, is_in_place, Carried(last) if is_readable else None)
        return self._lists.setdefault(id(part.container), made) if is_in_place else made

    def _concatenated(self, part: Any, end: Any, name: str) -> Concatenated | None:
        if not self._tracer.is_extended_by(part, end):
            return None
        return Concatenated(part, end.dtype, self._changes(part, end, name))

    def _new(self, end: Any, name: str) -> Any:
        """Return the template of a variable that has no usable value before the loop."""

        def new(leaf: Any) -> Any:
            if torch.is_tensor(leaf):
                return Carried(torch.zeros(leaf.shape, dtype=leaf.dtype))
            if isinstance(leaf, (*_CONSTANTS, Unusable)):
                return leaf
            return Unusable(self._changes(leaf, leaf, name))

        return values.as_copy(values.map_leaves(new, end))

    def _new_kind(self, part: Any, end: Any, name: str) -> Any:
        if isinstance(part, Concatenated):
            return Unusable(part.error)
        before = part.initial if isinstance(part, Carried) else part
        error = self._changes(part.before if isinstance(part, Collected) else before, end, name)
        if not self._runs or isinstance(part, Collected):
            return branches.unusable(error, part)
        return Overwritten(error, self._new(end, name))

    def _changes(self, before: Any, after: Any, name: str) -> Unconvertible:
        first, second = (branches.describe(self._tracer, each) for each in (before, after))
        return Unconvertible(
            self._site,
            f"{name} is {first} before a trip of this loop and {second} after it, but a loop in a "
            "plan can change only the values in tensors, not a shape, a dtype or an object",
            "give the tensor its full shape before the loop and write into it, as in "
            "`out[:, t] = y`; or append one tensor to a list on each trip, and stack the list",
        )

    def _as_tensors(self, items: list[Any]) -> list[Any]:
        """Return the entries that a trip added to a list, or [] if some are not tensors."""
        if not all(values.is_numeric(each) or isinstance(each, Rows) for each in items):
            return []
        return [each if isinstance(each, Rows) else self._tracer.as_tensor(each) for each in items]

    def _is_like(self, one: Any, other: Any) -> bool:
        return bool(one.dtype == other.dtype and self._tracer.sizes.have_same_shape(one, other))


def _parts(template: Any) -> Iterator[Any]:
    for part in values.leaves(template):
        yield part
        if isinstance(part, Overwritten):
            yield from _parts(part.template)
        elif isinstance(part, Collected) and part.last:
            yield part.last


def _is_unusable(part: Any) -> bool:
    items = part.items.values() if _is_sequence(part) else [part]
    return len(items) == 1 and all(isinstance(each, Unusable) for each in items)


def _is_sequence(saved: Any) -> bool:
    return isinstance(saved, Snapshot) and isinstance(saved.container, list | tuple)
