"""Notices when traced code changes an object that outlives the call, which a plan cannot do."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.control_flow.tracing import values

_DEPTH = 3
_OPAQUE = (torch.Tensor, FunctionType, MethodType, ModuleType, values.Unusable, *values.SYMBOLIC)
_NOT_STATE = private.MODULE_INTERNALS - {private.BUFFERS}


class Watch:
    """Remembers the state of the objects that a function can reach."""

    def __init__(self, outer: Callable[[], dict[str, Any]], local: Mapping[str, Any]) -> None:
        """`outer` returns the globals that the function uses. `local` has its local variables."""
        self._outer, self._bound = outer, outer()
        self._states: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        for name, value in self._bound.items():
            self._add(name, value, _DEPTH)
        for name, value in local.items():  # The containers in these are traced like variables.
            for leaf in values.leaves(value):
                self._add(name, leaf, _DEPTH)

    def change(self) -> str | None:
        """Return the name of something that has changed, such as `self.calls`, or None."""
        for name, value in self._outer().items():
            if not values.are_same(self._bound.get(name, value), value):
                return name
        for name, owner, before in self._states.values():
            now = _state(owner) or {}
            for key in [*before, *now]:
                if not values.are_same(before.get(key, values.ABSENT), now.get(key, values.ABSENT)):
                    return _member(name, owner, key)
        return None

    def _add(self, name: str, value: Any, depth: int) -> None:
        if not depth or id(value) in self._states or (state := _state(value)) is None:
            return
        self._states[id(value)] = name, value, state
        for key, member in state.items():
            self._add(_member(name, value, key), member, depth - 1)
        if isinstance(value, torch.nn.Module):
            for key, child in value.named_children():
                self._add(f"{name}.{key}", child, depth)


def _state(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, _OPAQUE) or type(value).__module__ == "logging":
        return None
    if isinstance(value, set | deque):
        return dict(enumerate(value))
    if (items := values.items_of(value)) is not None or not hasattr(value, "__dict__"):
        return items
    state = dict(vars(value))
    if isinstance(value, torch.nn.Module):
        state = {k: v for k, v in state.items() if k not in _NOT_STATE}
        state |= state.pop(private.BUFFERS)
        # Weight norm, spectral norm and pruning compute `weight` from `weight_g` or the like.
        derived = {name.rpartition("_")[0] for name in vars(value)[private.PARAMETERS]}
        state = {k: v for k, v in state.items() if k not in derived}
    return state


def _member(name: str, owner: Any, key: Any) -> str:
    return name if isinstance(owner, list | tuple | dict | set | deque) else f"{name}.{key}"
