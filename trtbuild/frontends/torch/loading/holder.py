"""Presents a plain object that holds torch modules, such as a predictor, as one nn.Module."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.arguments import find_method

_DEEPEST = 3  # Modules are searched for to this depth of nested attributes, lists and dicts.


class Holder(torch.nn.Module):
    """Wraps an object that is not an nn.Module, and takes the object's modules as its children.

    The two share one `__dict__`, so the object's attributes are treated as a module's are: they are
    reset between traces, and may be listed under `state`. Methods are looked up on the object.
    """

    __slots__ = ("held", "held_method")

    def __init__(self, held: Any, method: str | None) -> None:
        object.__setattr__(self, "__dict__", getattr(held, "__dict__", {}))
        object.__setattr__(self, "held", held)
        super().__init__()
        super().train(False)  # Only the children, which come next, say if the model is training.
        self.held_method = method
        self.find_children()

    @staticmethod
    def of(held: Any, method: str | None) -> Holder:
        """Wrap `held` in a Holder whose class has the same name and file, as errors show those."""
        kind = type(type(held).__name__, (Holder,), {"__module__": type(held).__module__})
        return kind(held, method)

    def __reduce_ex__(self, _: Any) -> Any:
        return Holder.of, (self.held, self.held_method)

    @property
    def forward(self) -> Any:
        held, method = self.held, self.held_method
        if method and method != "forward":
            return find_method(held, method)
        return held.forward if hasattr(held, "forward") else held.__call__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in vars(self).get(private.MODULES, ()):
            return super().__getattr__(name)
        return getattr(self.held, name)

    def find_children(self) -> None:
        """Register the object's modules as children. Call this again after the object changes."""
        vars(self)[private.MODULES].clear()
        vars(self)[private.MODULES].update(modules_in(self.held))

    def only_network(self) -> str:
        """Return the name of the only child that has parameters, or "" unless just one has."""
        names = [name for name, each in self.named_children() if list(each.parameters())]
        return names[0] if len(names) == 1 else ""


def modules_in(held: Any) -> dict[str, Any]:
    """Return the torch modules in an object. One at `nets["a"]` is named `nets_a`."""
    return {"_".join(path).replace(".", "_"): each for path, each in _search(held, ())}


def public_methods(held: Any) -> list[str]:
    methods = inspect.getmembers(type(held), inspect.isfunction)
    return [name for name, _ in methods if not name.startswith("_")]


def _search(item: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(item, torch.nn.Module):
        yield path, item
    elif len(path) < _DEEPEST and not isinstance(item, type | ModuleType):
        if isinstance(item, list | tuple):
            item = dict(enumerate(item))
        inner = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
        for name, each in inner.items():
            if isinstance(name, str | int) and name not in private.MODULE_INTERNALS:
                yield from _search(each, (*path, str(name)))
