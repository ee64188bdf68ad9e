"""Describes a call to a module as a recipe would: as named tensors and named constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
import torch

from trtbuild.frontends.torch.calling.arguments import parameters, positional_names
from trtbuild.frontends.torch.calling.containers import children, leaves, mapped
from trtbuild.recipe.schema.fields import DTYPE_NAMES

_DTYPES = frozenset(getattr(torch, name) for name in DTYPE_NAMES)
_MOST_CONSTANT_ITEMS = 64  # A longer list is data, and would make the recipe unreadable.


class NeedsTorch(Exception):
    """Says why no plan can stand in for a module. The text follows the module's name."""


class Call(NamedTuple):
    arguments: dict[str, Any]
    """The arguments that were passed, by name. The first `positional` were passed by position."""
    positional: int
    tensors: dict[str, Any]
    """The tensors among the arguments, by dotted name, such as `cond.text`."""
    constants: dict[str, Any]
    """All other values in the form that YAML would give, including the arguments' defaults."""

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(each.shape) for each in self.tensors.values())

    def pass_to(self, forward: Callable[..., Any]) -> Any:
        items = list(self.arguments.items())
        args = (value for _, value in items[: self.positional])
        return forward(*args, **dict(items[self.positional :]))

    def with_tensors(self, tensors: Mapping[str, Any]) -> Call:
        """Return this call with other tensors, in new containers of the same types."""
        arguments = mapped(self.arguments, lambda name, value: tensors.get(name, value))
        return self._replace(arguments=arguments, tensors=dict(tensors))


class CallReader:
    """Reads the calls to one method. Passing by position or by keyword gives the same `Call`."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._parameters = known = parameters(forward)
        self._takes_any_positional = any(p.kind is p.VAR_POSITIONAL for p in known.values())
        self._order = {name: index for index, name in enumerate(known)}
        self.defaults = {
            name: _as_constant(each.default)
            for name, each in known.items()
            if each.default is not Parameter.empty and _is_constant(each.default)
        }

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Describe a call, or raise NeedsTorch if a recipe could not state its arguments."""
        arguments = dict(zip(positional_names(self._parameters), args, strict=False))
        if len(arguments) < len(args) or not arguments.keys().isdisjoint(kwargs):
            raise NeedsTorch("is called with arguments that its forward() does not take")
        if self._takes_any_positional and not kwargs.keys() <= self._parameters.keys():
            raise NeedsTorch("takes *args and **kwargs, so its arguments have no fixed names")
        if len(kwargs) > 1:
            kwargs = dict(sorted(kwargs.items(), key=self._position))
        call = Call(arguments | kwargs, len(args), {}, self.defaults.copy())
        for name, value in call.arguments.items():
            if name in self._parameters and value is self._parameters[name].default:
                continue
            call.constants.pop(name, None)
            _add(call, name, value)
        return call

    def _position(self, item: tuple[str, Any]) -> tuple[int, str]:
        return self._order.get(item[0], len(self._order)), item[0]


def tensors_in(value: Any) -> list[Any]:
    return [each for _, each in leaves(value) if isinstance(each, torch.Tensor)]


def autocast_dtypes() -> dict[str, torch.dtype]:
    """Return the autocast dtype of each device type on which autocast is on, the GPU first."""
    kinds = (kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def wait_for_the_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _add(call: Call, name: str, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        if value.dtype not in _DTYPES or value.layout is not torch.strided or value.is_nested:
            raise NeedsTorch(f"takes a kind of tensor as `{name}` that TensorRT does not have")
        call.tensors[name] = value
    elif _is_constant(value):
        call.constants[name] = _as_constant(value)
    elif not tensors_in(value) or not (items := children(value)):
        raise NeedsTorch(f"takes a {type(value).__name__} as `{name}`, which no plan can take")
    else:
        for key, item in items.items():
            if not isinstance(key, str | int) or "." in str(key):
                raise NeedsTorch(f"takes the key {key!r} in `{name}`, which a recipe cannot name")
            _add(call, f"{name}.{key}", item)


def _is_constant(value: Any) -> bool:
    """Return whether a value can be written in a recipe, and be read back with the same meaning."""
    if value is None or type(value) in (bool, int, str):
        return True
    if isinstance(value, float | np.floating | np.integer | np.bool_):
        return math.isfinite(value)
    if type(value) is dict:
        return all(type(key) is str for key in value) and _is_constant(list(value.values()))
    is_a_list = type(value) in (list, tuple, torch.Size) and len(value) <= _MOST_CONSTANT_ITEMS
    return is_a_list and all(map(_is_constant, value))


def _as_constant(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_constant(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_constant, value))
    return value.item() if isinstance(value, np.generic) else value
