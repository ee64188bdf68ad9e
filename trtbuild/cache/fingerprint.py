"""Hashes live Python objects: their code, their attributes and every object that they refer to.

The hash may change when nothing relevant has changed, which only costs a cache miss.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import cache, singledispatch
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from trtbuild.tracking import file_reads
from trtbuild.tracking.installed import is_library

_ATOMS = (type(None), bool, int, float, complex, str, bytes)


class Fingerprint:
    """Accumulates a hash of the objects that are added to it. `str` gives the hex digest."""

    def __init__(self, *objects: Any) -> None:
        self._hash = hashlib.sha256()
        # This keeps each object alive, so that Python cannot reuse its id.
        self._seen: dict[int, tuple[int, Any]] = {}
        self.add(*objects)

    def __str__(self) -> str:
        return self._hash.hexdigest()

    def add(self, *objects: Any) -> None:
        pending = list(objects)
        while pending:
            item = pending.pop()
            if type(item) in _ATOMS:
                self._hash.update(f"{item!a},".encode())
            elif type(item) is tuple:
                pending += [*item, len(item)]
            elif id(item) in self._seen:
                self._hash.update(f"@{self._seen[id(item)][0]},".encode())
            else:
                self._seen[id(item)] = len(self._seen), item
                pending.append((type(item).__name__, *parts(item)))


@singledispatch
def parts(item: Any) -> Iterable[Any]:
    """Return the values to hash for an object. By default these are what pickle would save."""
    try:
        saved = item.__reduce_ex__(4)
        return (tuple(each) if isinstance(each, Iterator) else each for each in saved)
    except Exception:  # An object that cannot be pickled may raise any exception.
        return type(item), getattr(item, "__dict__", None)


@parts.register(list)
def _items(items: list[Any]) -> Iterable[Any]:
    return *items, getattr(items, "__dict__", None)


@parts.register(dict)
@parts.register(MappingProxyType)
def _entries(mapping: dict[Any, Any]) -> Iterable[Any]:
    return *mapping.items(), getattr(mapping, "__dict__", None)


@parts.register(set)
@parts.register(frozenset)
def _members(members: set[Any]) -> Iterable[Any]:
    return sorted(members, key=repr)


@parts.register(np.ndarray)
def _elements(array: Any) -> Iterable[Any]:
    if array.dtype.hasobject:
        return array.shape, array.tolist()
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return str(array.dtype), array.shape, hashlib.sha256(content.data).hexdigest()


@parts.register(CodeType)
def _instructions(code: CodeType) -> Iterable[Any]:
    return code.co_code, code.co_consts, code.co_names, code.co_varnames


@parts.register(CellType)
def _content(cell: CellType) -> Iterable[Any]:
    return () if cell == CellType() else (cell.cell_contents,)


@parts.register(FunctionType)
def _function(function: FunctionType) -> Iterable[Any]:
    scope = function.__globals__
    if library := _library_id(scope.get("__name__", "")):
        # A library function's closure may hold the user's objects, so hash the closure too.
        return library, function.__qualname__, function.__closure__
    used = ((name, scope[name]) for name in _names_in(function.__code__) if name in scope)
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__code__, function.__closure__, defaults, vars(function), *used


@parts.register(classmethod)
@parts.register(staticmethod)
@parts.register(property)
def _wrapped(method: Any) -> Iterable[Any]:
    return [method.fget if isinstance(method, property) else method.__func__]


@parts.register(type)
def _class(kind: type) -> Iterable[Any]:
    if library := _library_id(kind.__module__):
        return library, kind.__qualname__
    # pickle adds `__slotnames__` to a class as a side effect, which must not change the hash.
    members = (item for item in vars(kind).items() if item[0] != "__slotnames__")
    return kind.__bases__, *members


@parts.register(ModuleType)
def _module(module: ModuleType) -> Iterable[Any]:
    if library := _library_id(module.__name__):
        return [library]
    return (item for item in vars(module).items() if not item[0].startswith("__"))


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that a function and its nested functions use."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _library_id(name: str) -> str | None:
    """Return a string that identifies a library module's code, or None for a user's module."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if not file:
        return name if name in sys.builtin_module_names else None
    if name == "__main__" or not is_library(file):
        return None
    return _hash_of(file, file_reads.stamp(file)) if file.endswith(".py") else name


@cache
def _hash_of(file: str, stamp: file_reads.Stamp) -> str:
    """Hash a library's source file, since users sometimes edit an installed package."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if stamp else file
