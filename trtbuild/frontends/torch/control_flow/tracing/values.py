"""Takes snapshots of Python values, so that a trace can go back and run the other side of an `if`.

A snapshot copies containers, such as lists, dicts and dataclasses. It shares all else.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.control_flow.sites import Unconvertible

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (bool, int, float, *SYMBOLIC)
ABSENT: Any = object()
"""Stands for a variable that has not been assigned."""


class Unusable:
    """Takes the place of a value that a plan cannot hold, and raises the reason if it is used.

    Most such values are temporaries that nothing reads again.
    """

    def __init__(self, error: Unconvertible) -> None:
        self.error = error

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error

    __bool__ = __call__ = __getattr__ = __getitem__ = __index__ = __iter__ = __len__ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        found = leaves(snapshot([args, kwargs]))
        raise next(each for each in found if isinstance(each, Unusable)).error


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """Holds what a container contained at one moment."""

    container: Any
    items: dict[Any, Any]
    """The snapshot of each item, by its index, key or attribute name."""
    is_copy: bool = False
    """Whether `restore` makes a new container like `container`, and leaves that one alone."""

    def with_items(self, items: dict[Any, Any], other: Snapshot | None = None) -> Snapshot:
        """Return a snapshot of these items, which is a copy if `other` is of another container."""
        is_apart = other is not None and (other.is_copy or other.container is not self.container)
        return Snapshot(self.container, items, self.is_copy or is_apart)


def snapshot(value: Any, around: tuple[int, ...] = ()) -> Any:
    """Return a `Snapshot` of a container, or any other value as it is."""
    if id(value) in around or (items := items_of(value)) is None:
        return value
    around = (*around, id(value))
    return Snapshot(value, {key: snapshot(each, around) for key, each in items.items()})


def restore(saved: Any) -> Any:
    """Put the saved items back into their containers, and return the outermost one."""
    if not isinstance(saved, Snapshot):
        return saved
    container, items = saved.container, {key: restore(each) for key, each in saved.items.items()}
    if not saved.is_copy and are_identical(items, items_of(container) or {}):
        return container
    if isinstance(container, tuple):
        is_named = hasattr(container, "_fields")
        return type(container)(*items.values()) if is_named else type(container)(items.values())
    if isinstance(container, list):
        container = type(container)() if saved.is_copy else container
        list.__setitem__(container, slice(None), items.values())
        return container
    container = copy.copy(container) if saved.is_copy else container
    table = container if isinstance(container, dict) else vars(container)
    if list(table) != list(items):
        table.clear()
    for key, each in items.items():
        table[key] = each
    return container


def items_of(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by their index, key or attribute name. Otherwise return None."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        return dict(enumerate(list.__iter__(value) if issubclass(kind, list) else value))
    if issubclass(kind, dict):
        return dict(value.items())
    is_record = kind is SimpleNamespace or dataclasses.is_dataclass(kind)
    if is_record and hasattr(value, "__dict__") and not issubclass(kind, torch.nn.Module):
        return dict(vars(value))
    return None


def leaves(saved: Any) -> list[Any]:
    if not isinstance(saved, Snapshot):
        return [saved]
    return [leaf for each in saved.items.values() for leaf in leaves(each)]


def map_leaves(change: Callable[[Any], Any], saved: Any) -> Any:
    if not isinstance(saved, Snapshot):
        return change(saved)
    return saved.with_items({key: map_leaves(change, each) for key, each in saved.items.items()})


def as_copy(saved: Any) -> Any:
    """Return a snapshot that restores into new containers."""
    if not isinstance(saved, Snapshot):
        return saved
    items = {key: as_copy(each) for key, each in saved.items.items()}
    return Snapshot(saved.container, items, is_copy=True)


def are_alike(one: Any, other: Any) -> bool:
    """Return whether both are snapshots of one type of container, with the same keys."""
    return (
        isinstance(one, Snapshot)
        and isinstance(other, Snapshot)
        and type(one.container) is type(other.container)
        and one.items.keys() == other.items.keys()
    )


def are_identical(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return one.keys() == other.keys() and all(are_same(one[key], other[key]) for key in one)


def are_same(one: Any, other: Any) -> bool:
    """Return whether two values are known to be equal, without looking into a tensor."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, SYMBOLIC):
        return bool(one.node.expr == other.node.expr)
    if isinstance(one, Snapshot):
        return are_alike(one, other) and are_identical(one.items, other.items)
    return isinstance(one, int | float | str | range | torch.dtype | torch.device) and one == other


def storage_of(tensor: Any) -> Any:
    """Return the tensor that owns the memory of a view, or else the tensor itself."""
    base = getattr(tensor, private.VIEWED_TENSOR)
    return tensor if base is None else base


def is_numeric(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, *NUMBERS))


def as_tensor(value: Any, like: Any = None) -> Any:
    """Return a Python number as a tensor that can stand in for `like`. A tensor stays as it is."""
    if torch.is_tensor(value):
        return value
    dtype = dtype_of(value) if like is None else torch.promote_types(*map(dtype_of, (value, like)))
    if torch.is_tensor(like) and (like.is_floating_point() or not dtype.is_floating_point):
        dtype = dtype if like.dtype == torch.bool else like.dtype
    return torch.scalar_tensor(value, dtype=dtype).expand(getattr(like, "shape", ()))


def select(condition: Any, one: Any, other: Any) -> Any:
    """Compute `torch.where`, which onnxruntime lacks for bool values."""
    if one.dtype == torch.bool:
        return condition & one | ~condition & other
    return torch.where(condition, one, other)


def dtype_of(value: Any) -> torch.dtype:
    if torch.is_tensor(value):
        return value.dtype
    if isinstance(value, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(value, int | torch.SymInt) else torch.float32
