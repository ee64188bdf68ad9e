"""Represents ranges and lists whose length is a dynamic size, as `range` and `list` cannot."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from trtbuild.frontends.torch.control_flow.sites import Site, Unconvertible, value_needed
from trtbuild.frontends.torch.control_flow.tracing import values


class Steps:
    """Describes the items of a `for` by their number, and a function from an index to an item."""

    def __init__(self, count: Any, item: Callable[[Any], Any]) -> None:
        """`count` is a size, or a tensor if it depends on data."""
        self.count, self.item = count, item

    @classmethod
    def of_range(cls, *bounds: Any) -> Steps:
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if torch.is_tensor(step):
            raise Unconvertible(
                Site.of_caller("range()"),
                "the step of this range depends on data",
                "write the loop as a `while`",
            )
        span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
        count = at_least_zero(span if values.are_same(stride, 1) else (span + stride - 1) // stride)
        return cls(count, lambda index: _plus(_times(index, step), start))

    def after(self, skipped: Any) -> Steps:
        count = at_least_zero(self.count - skipped)
        return Steps(count, lambda index: self.item(_plus(index, skipped)))

    def reversed(self) -> Steps:
        return Steps(self.count, lambda index: self.item(-index + (self.count - 1)))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return self.item(key + self.count if isinstance(key, int) and key < 0 else key)
        if key == slice(None, None, -1):
            return self.reversed()
        return self.__iter__()

    def __iter__(self) -> NoReturn:
        raise value_needed()


def at_least_zero(count: Any) -> Any:
    return count.clamp(min=0) if torch.is_tensor(count) else torch.sym_max(count, 0)


def _plus(index: Any, offset: Any) -> Any:
    return index if values.are_same(offset, 0) else index + offset


def _times(index: Any, factor: Any) -> Any:
    return index if values.are_same(factor, 1) else index * factor


@dataclass
class Rows:
    """Stands for as many items of a `DynamicList` as `stacked` has rows."""

    stacked: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """Compute `torch.stack` or `torch.cat` of a list that holds `Rows`."""
        if function is torch.stack:
            parts, axis = _list_and_axis(args, kwargs)
            return stacked(parts).movedim(0, axis)
        if join := Join.of_call(function, args, kwargs):
            return join.result()
        raise value_needed()


@dataclass(frozen=True)
class Join:
    """Holds the arguments of a `torch.cat`."""

    pieces: list[Any]
    axis: int

    @classmethod
    def of_call(cls, function: Any, args: Any, kwargs: Any) -> Join | None:
        is_cat = function in (torch.cat, torch.concat, torch.concatenate)
        return cls(*_list_and_axis(args, kwargs)) if is_cat else None

    def result(self) -> Any:
        return _joined([_end_to_end(each, self.axis) for each in self.pieces], self.axis)


def _list_and_axis(args: Any, kwargs: Any) -> tuple[list[Any], int]:
    given = dict(zip(("tensors", "dim"), args, strict=False)) | (kwargs or {})
    return _parts(given.get("tensors", ())), given.get("dim", given.get("axis", 0))


class Earlier:
    """Stands for what a list holds when a trip starts, in the loop that appends to it."""

    def __init__(self, last: Any) -> None:
        self.last = last
        """The last item, or ABSENT if the list is empty before the loop."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unconvertible(
            Site.of_caller("list"),
            "the loop reads the list that it appends to, which is longer on each trip, but the "
            "tensors in a loop must keep their shapes",
            "read only the last item, `[-1]`, or write into a tensor of full length and mask it",
        )


class DynamicList(list[Any]):
    """Stands for a list of tensors of dynamic length. Some entries are `Rows` or `Earlier`."""

    def steps(self) -> Steps:
        rows = stacked(_parts(self))
        return Steps(rows.shape[0], lambda index: rows[index])

    def __getitem__(self, key: Any) -> Any:
        parts = _parts(self)
        if type(key) is int and -len(parts) <= key < len(parts):
            *passed, found = parts[: key + 1] if key >= 0 else parts[key:][::-1]
            if not any(isinstance(each, Rows | Earlier) for each in passed):
                if isinstance(found, Earlier) and key + len(passed) == -1:
                    return (
                        Earlier.__torch_function__() if found.last is values.ABSENT else found.last
                    )
                if not isinstance(found, Rows | Earlier):
                    return found
        if not isinstance(key, slice):
            return stacked(parts)[key]
        if key == slice(None, None, -1):
            return DynamicList([Rows(stacked(parts).flip(0))])
        return DynamicList([Rows(stacked(parts)[key])])

    def reverse(self) -> None:
        list.__setitem__(self, slice(None), _parts(self[::-1]))

    def extend(self, items: Any) -> None:
        list.extend(self, _parts(items))

    def __iadd__(self, items: Any) -> DynamicList:
        self.extend(items)
        return self

    def __add__(self, items: Any) -> DynamicList:
        return DynamicList([*_parts(self), *_parts(items)])

    def __radd__(self, items: Any) -> DynamicList:
        return DynamicList([*_parts(items), *_parts(self)])

    def has_items(self) -> Any:
        parts = _parts(self)
        lasts = (each.last if isinstance(each, Earlier) else each for each in parts)
        return any(map(torch.is_tensor, lasts)) or self.steps().count > 0

    def __iter__(self) -> Iterator[Any]:
        self.steps()  # This raises a clearer error if the list is still growing.
        raise value_needed()

    __len__ = __reversed__ = pop = __setitem__ = __iter__  # type: ignore[assignment]


def stacked(parts: Sequence[Any]) -> Any:
    """Return the entries of a `DynamicList` as one tensor, with a row for each item."""
    if any(isinstance(each, Earlier) for each in parts):
        Earlier.__torch_function__()
    rows = [
        each.stacked if isinstance(each, Rows) else values.as_tensor(each)[None] for each in parts
    ]
    return _joined(rows, 0)


def _joined(tensors: list[Any], axis: int) -> Any:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]


def _end_to_end(part: Any, axis: int) -> Any:
    if not isinstance(part, Rows):
        return part
    axis %= part.stacked.dim() - 1
    return part.stacked.movedim(0, axis).flatten(axis, axis + 1)


def _parts(items: Any) -> list[Any]:
    return list(list.__iter__(items) if isinstance(items, list) else items)


def steps_of(items: Any) -> Steps | None:
    """Return the items as `Steps` if they can be indexed by a traced index, and else None."""
    if isinstance(items, Steps):
        return items
    if isinstance(items, range):
        return Steps.of_range(items.start, items.stop, items.step)
    if torch.is_tensor(items) and items.dim():
        return Steps(items.shape[0], lambda index: items[index])
    if isinstance(items, list) and any(isinstance(each, Rows | Earlier) for each in _parts(items)):
        return DynamicList(_parts(items)).steps()
    return None


def is_dynamic(items: Any) -> bool:
    """Return whether Python cannot tell how many items there are."""
    if torch.is_tensor(items):
        return bool(items.dim()) and is_symbolic(items.shape[0])
    if isinstance(items, list):
        return any(isinstance(each, Rows | Earlier) for each in _parts(items))
    return isinstance(items, Steps)


def is_symbolic(size: Any) -> bool:
    return isinstance(size, values.SYMBOLIC) and bool(size.node.expr.free_symbols)
