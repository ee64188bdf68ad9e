"""Keeps traced tensors out of the caches that a model's code holds outside its modules.

Research code often stores a grid or a mask in a global dict, keyed by the input's shape. A trace
would leave a tensor with no data there, which the next trace or the next real call would then use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.guards.symbolic_builtins import files_of

_DEPTH = 3  # This reaches `CACHE[device][shape]` in a class attribute.


@contextmanager
def restored(model: Any) -> Iterator[None]:
    """On leaving the block, remove the tensors that the model's code cached during it.

    A cache may be a global or a class attribute. It may also be a dict or list that is held by a
    global, a class attribute, a submodule, or a function's default argument or closure.
    """
    if torch.compiler.is_dynamo_compiling():  # Dynamo reads the bytecode, and stores nothing.
        yield
        return
    seen: set[int] = set()
    with ExitStack() as undo:

        def watch(value: Any, file: str, depth: int) -> None:
            if id(value) in seen or depth > _DEPTH:
                return
            seen.add(id(value))
            if restore := _restorer(value, file):
                undo.callback(restore)
            for member in _members(value, file):
                watch(member, file, depth + 1)

        for file in files_of(model):
            watch(vars(file), file.__name__, 0)
        for module in model.modules():
            for name in vars(module).keys() - private.MODULE_INTERNALS:
                watch(vars(module)[name], "", 1)
        yield


def _members(value: Any, file: str) -> list[Any]:
    """Return the objects directly inside `value`. Code from outside `file` is not searched."""
    kind = type(value)
    if issubclass(kind, dict):
        return [each for key, each in dict.items(value) if not _is_dunder(key)]
    if kind is list:
        return list(value)
    if issubclass(kind, type) and value.__module__ == file:
        return list(vars(value).values())
    if kind is FunctionType and value.__module__ == file:
        members = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has not been assigned yet.
                members.append(cell.cell_contents)
        return members
    return []


def _is_dunder(key: Any) -> bool:
    return isinstance(key, str) and key.startswith("__")


def _restorer(value: Any, file: str) -> Callable[[], None] | None:
    """Snapshot `value`, and return a function that removes the tensors stored in it since then."""
    kind = type(value)
    if kind is list:
        return partial(_restore_list, value, list(value))
    if issubclass(kind, dict):
        before = dict(dict.items(value))
        return partial(_restore_entries, value, before, value.__setitem__, value.__delitem__)
    if issubclass(kind, type) and value.__module__ == file:
        put, remove = partial(setattr, value), partial(delattr, value)
        return partial(_restore_entries, vars(value), dict(vars(value)), put, remove)
    return None


def _restore_list(items: list[Any], before: list[Any]) -> None:
    old = set(map(id, before))
    if any(id(each) not in old and _is_traced(each) for each in items):
        items[:] = before


def _restore_entries(
    table: Mapping[Any, Any],
    before: dict[Any, Any],
    put: Callable[[Any, Any], None],
    remove: Callable[[Any], None],
) -> None:
    changed = {k: each for k, each in table.items() if k not in before or before[k] is not each}
    if not _is_traced(changed):
        return
    for key in changed:  # A size that is stored beside the tensor must go back with it.
        if key in before:
            put(key, before[key])
        else:
            remove(key)


def _is_traced(value: Any) -> bool:
    """Return whether `value` is a tensor or a symbolic size, or a container that holds one."""
    if isinstance(value, dict | list | tuple):
        return any(map(_is_traced, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat)
