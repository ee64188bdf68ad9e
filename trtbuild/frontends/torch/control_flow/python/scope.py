"""Holds the variables of one call of an interpreted function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from trtbuild.frontends.torch.control_flow.sites import Unconvertible
from trtbuild.frontends.torch.control_flow.tracing.values import Unusable

_MODULE_NAMES = ("__builtins__", "__name__", "__package__")


class Scope(dict[str, Any]):
    """Serves as both the locals and the globals of the code that the interpreter runs.

    One dict must be both, or a comprehension or a lambda would not see the local variables.
    """

    def __init__(self, outer: MutableMapping[str, Any], shared: frozenset[str]) -> None:
        super().__init__({name: outer[name] for name in _MODULE_NAMES if name in outer})
        self.outer = outer
        self.shared = shared
        """The names that the function declares `global` or `nonlocal`."""

    def outer_values(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of these variables that belong to an enclosing function or to the module."""
        found = {}
        for name in set(names) - self.keys():
            with suppress(KeyError, ValueError, Unconvertible):  # It has no usable value.
                found[name] = self.outer[name]
        return found

    def __missing__(self, name: str) -> Any:
        return self.outer[name]

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := super().__getitem__(name), Unusable):
            raise value.error
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.shared:
            self.outer[name] = value
        else:
            super().__setitem__(name, value)


class Enclosing(MutableMapping[str, Any]):
    """Gives access to the closure variables and the globals of a real function."""

    def __init__(self, function: FunctionType) -> None:
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        self._cells = dict(zip(names, cells, strict=True))
        self._globals = function.__globals__

    def __getitem__(self, name: str) -> Any:
        return self._cells[name].cell_contents if name in self._cells else self._globals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        del self._globals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._globals | self._cells)

    def __len__(self) -> int:
        return len(self._globals | self._cells)
