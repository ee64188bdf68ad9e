"""Calls a class or function with a recipe's `args`, and builds the objects that those describe."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import inspect
import typing
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Any

from trtbuild.errors import Key, RecipeError, listed, suggest
from trtbuild.frontends.torch.calling.arguments import VARIADIC
from trtbuild.frontends.torch.calling.devices import RedirectToCpu
from trtbuild.recipe.schema.model import TARGET
from trtbuild.recipe.yaml.validation import dotted
from trtbuild.tracking import usercode

_POSITIONAL, _PARTIAL, _RECURSIVE = "_args_", "_partial_", "_recursive_"
_HYDRA_KEYS = (TARGET, _POSITIONAL, _PARTIAL, _RECURSIVE, "_convert_")


@dataclasses.dataclass(frozen=True)
class Constructor:
    importer: usercode.Importer

    def call(
        self, function: Any, args: Mapping[str, Any], key: Key, activity: str, blamed: Key = ()
    ) -> Any:
        """Call `function` with the arguments that the recipe has at `key`.

        If it raises, the error says "`activity` failed", at the recipe key `blamed` or else `key`.
        """
        given = {name: value for name, value in args.items() if name not in _HYDRA_KEYS}
        positional = args.get(_POSITIONAL, [])
        if not isinstance(positional, list):
            raise RecipeError(
                f"`{_POSITIONAL}` should be a list of positional arguments, but is a "
                f"{type(positional).__name__}",
                fix=f"write `{_POSITIONAL}: [VALUE]`",
                key=(*key, _POSITIONAL),
            )
        if args.get(_RECURSIVE, True):
            positional = self._value(positional, None, (*key, _POSITIONAL))
            given = self.arguments(given, key, _annotations(function))
        if args.get(_PARTIAL):
            return partial(function, *positional, **given)
        with usercode.blaming_user(activity, blamed or key, self.importer.fix_for), RedirectToCpu():
            try:
                return function(*positional, **given)
            except TypeError:  # The call comes first, since a decorator may fill in arguments.
                _require_matching_signature(function, len(positional), list(given), key)
                raise

    def arguments(
        self, args: Mapping[str, Any], key: Key, annotations: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return `args` with each mapping that describes an object replaced by that object."""
        kinds = annotations or {}
        return {
            name: self._value(each, kinds.get(name), (*key, name)) for name, each in args.items()
        }

    def _value(self, value: Any, annotation: Any, key: Key) -> Any:
        if isinstance(value, dict) and TARGET in value:
            return self.call(
                self._target(value[TARGET], key), value, key, f"making `{dotted(key)}`"
            )
        kinds = _alternatives(annotation)
        if isinstance(value, dict):
            if dict not in kinds and (record := next(filter(_is_record, kinds), None)):
                return self.call(record, value, key, f"making `{dotted(key)}`")
            items = next((typing.get_args(k)[-1] for k in kinds if typing.get_args(k)), None)
            return self.arguments(value, key, dict.fromkeys(value, items))
        if isinstance(value, list):
            items = next((typing.get_args(k)[0] for k in kinds if typing.get_args(k)), None)
            return [self._value(each, items, (*key, index)) for index, each in enumerate(value)]
        if len(kinds) == 1 and isinstance(kinds[0], enum.EnumMeta):
            members: Mapping[str, Any] = kinds[0].__members__
            return next((m for name, m in members.items() if value in (name, m.value)), value)
        return value

    def _target(self, name: Any, key: Key) -> Any:
        is_name = isinstance(name, str) and name.strip(". ")
        found = self.importer.find(name.strip(), (*key, TARGET)) if is_name else None
        if not callable(found):
            raise RecipeError(
                f"`{TARGET}: {name}` does not name a class or a function",
                fix=f"write it like `{TARGET}: package.module.Class`",
                key=(*key, TARGET),
            )
        return found


def _parameters(function: Any) -> dict[str, Parameter]:
    with suppress(ValueError, TypeError):  # A compiled function may have no signature.
        return dict(inspect.signature(function).parameters)
    return {"kwargs": Parameter("kwargs", Parameter.VAR_KEYWORD)}


def _annotations(function: Any) -> dict[str, Any]:
    """Return the type of each parameter of a function or class, where it can be evaluated."""
    code = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    scope, found = getattr(code, "__globals__", {}), dict[str, Any]()
    for name, parameter in _parameters(function).items():
        with suppress(Exception):  # An annotation may use a name that only type checkers import.
            one = SimpleNamespace(__annotations__={name: parameter.annotation})
            found |= typing.get_type_hints(one, scope)
    return found


def _alternatives(annotation: Any) -> list[Any]:
    """Return the types in a union, apart from None, or else the one type."""
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    kinds = typing.get_args(annotation) if is_union else [annotation]
    return [kind for kind in kinds if kind is not type(None)]


def _is_record(kind: Any) -> bool:
    """Return whether a type is a dataclass, a named tuple or a namespace."""
    is_namespace = kind in (argparse.Namespace, SimpleNamespace)
    return is_namespace or dataclasses.is_dataclass(kind) or hasattr(kind, "_field_defaults")


def _require_matching_signature(function: Any, positional: int, given: list[str], key: Key) -> None:
    """Raise RecipeError if `given` has a name that the function lacks, or lacks one it needs."""
    parameters, label = _parameters(function), getattr(function, "__name__", "the function")
    named = [each for each in parameters.values() if each.kind not in VARIADIC][positional:]
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    if not takes_any and (unknown := [name for name in given if name not in parameters]):
        raise RecipeError(
            f"{label}() has no argument `{unknown[0]}`",
            fix=suggest(str(unknown[0]), (each.name for each in named)),
            key=(*key, unknown[0]),
        )
    if missing := [
        each.name for each in named if each.default is each.empty and each.name not in given
    ]:
        kinds = _annotations(function)
        pairs = ", ".join(f"{name}: {_placeholder(kinds.get(name))}" for name in missing)
        raise RecipeError(
            f"{label}() needs a value for {listed(missing, 20)}",
            fix=f"add to `{dotted(key[:-1])}`, and fill in: `{key[-1]}: {{{pairs}}}`"
            if isinstance(key[-1], str)
            else f"add to `{dotted(key)}`, and fill in: `{pairs}`",
            key=(*key, missing[0]),
        )


def _placeholder(annotation: Any) -> str:
    """Return the YAML to fill in for an argument of this type, such as `{depth: INT}`."""
    kind = next(iter(_alternatives(annotation)), None)
    if kind in (int, float, bool, str):
        return str(kind.__name__).upper()
    if _is_record(kind):
        needed = (p for p in _parameters(kind).values() if p.default is p.empty)
        return f"{{{', '.join(f'{p.name}: VALUE' for p in needed if p.kind not in VARIADIC)}}}"
    return f"{{{TARGET}: MODULE.CLASS}}" if hasattr(kind, "state_dict") else "VALUE"
