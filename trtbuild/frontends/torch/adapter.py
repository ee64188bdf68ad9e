"""Presents any module as one that takes tensors in order and returns a flat tuple of them."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter
from itertools import takewhile
from typing import Any

import torch

from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.frontends.torch.translations import Translating
from trtbuild.records.graph import TensorSpec


@dataclasses.dataclass
class Loaded:
    module: Any
    hints: list[TensorSpec] = dataclasses.field(default_factory=list)
    """The inputs, where the library can tell them."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    part: Any = None
    """The submodule to build, if not the whole."""


def module_path(path: str) -> str:
    """Without what the adapter adds in front."""
    return path.removeprefix("wrapped_model").lstrip(".")


@contextmanager
def inference() -> Iterator[None]:
    """No trace takes the fast path of nn.TransformerEncoder, which puts zeros at the padding."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class Adapter(torch.nn.Module):
    def __init__(self, module: Any, input_names: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.wrapped_model = module
        self.input_names, self.wanted = list(input_names), list(outputs)
        self.by_position = _positional_names(module, self.input_names)
        self.eval()
        self.has_scripts = any(isinstance(m, torch.jit.ScriptModule) for m in module.modules())
        plain = (part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule))
        states = [(part, _attributes(vars(part))) for part in plain]
        self._states = lambda: states  # hidden from the exporters, which walk every attribute

    @contextmanager
    def as_it_was_made(self) -> Iterator[None]:
        """What one run caches on a module must reach neither a trace nor, from it, a later run."""
        self._restore()
        try:
            with inference():
                yield
        finally:
            self._restore()

    def _restore(self) -> None:
        for part, attributes in self._states():
            vars(part).clear()
            vars(part).update(_attributes(attributes))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with Translating():
            return tuple(self.named_outputs(*tensors).values())

    def named_outputs(self, *tensors: Any) -> dict[str, Any]:
        arguments = dict(zip(self.input_names, tensors, strict=True))
        positional = [arguments.pop(name) for name in self.by_position]
        result = self.wrapped_model(*positional, **arguments)
        leaves = dict(_leaves(result, ""))
        if not leaves:
            raise RecipeError("forward() returns no tensor", key=("model",))
        if _fields(result) is not None:
            return _picked(leaves, self.wanted)
        if self.wanted and len(self.wanted) != len(leaves):
            raise RecipeError(
                f"forward() returns {len(leaves)} tensor(s); `outputs` names {len(self.wanted)}",
                fix="give each of them a name",
                key=("outputs",),
            )
        names = self.wanted or [f"output_{path}" if path else "output" for path in leaves]
        return dict(zip(names, leaves.values(), strict=True))


def _attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: copy.copy(v) if type(v) in (dict, list) else v for k, v in attributes.items()}


def _parameters(module: Any) -> list[Parameter]:
    if not hasattr(module.forward, "schema"):
        return list(inspect.signature(module.forward).parameters.values())
    return [
        Parameter(
            each.name.partition(".")[0],
            Parameter.POSITIONAL_OR_KEYWORD,
            default=each.default_value if each.has_default_value() else Parameter.empty,
        )
        for each in module.forward.schema.arguments[1:]  # TorchScript's
    ]


def _positional_names(module: Any, names: list[str]) -> list[str]:
    """Check the recipe's names against forward(), and return those it takes only by position."""
    parameters = _parameters(module)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    known, kinds = [p.name for p in named], {p.kind for p in parameters}
    unknown = [name for name in names if name not in known]
    missing = [p.name for p in named if p.default is p.empty and p.name not in names]
    if unknown and not missing and Parameter.VAR_POSITIONAL in kinds:
        return [*(name for name in known if name in names), *unknown]
    if unknown and (missing or Parameter.VAR_KEYWORD not in kinds):
        raise RecipeError(
            f"the model's forward() has no argument `{unknown[0]}`",
            fix=suggest(unknown[0], known),
            key=("inputs", unknown[0]),
        )
    if missing or not names:
        example = "".join(f"\n  {n}: {{shape: [batch, ...]}}" for n in missing or known[:1] or "x")
        raise RecipeError(
            f"the recipe must describe the model's input {listed(missing or known[:1])}",
            fix=f"add, with your own shapes:\ninputs:{example}",
            key=("inputs",),
        )
    # Hooks, and wrappers that take *args, expect the leading arguments by position.
    leading = takewhile(lambda p: p.name in names and p.kind != p.KEYWORD_ONLY, named)
    return [p.name for p in leading]


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The tensors in a result, by dotted path. Whatever else it holds is no output."""
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    fields = _fields(value)
    if fields is None:
        fields = dict(enumerate(value)) if isinstance(value, tuple | list) else {}
    for name, item in fields.items():
        yield from _leaves(item, f"{path}.{name}" if path else str(name))


def _picked(leaves: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
    def covers(name: str, path: str) -> bool:
        return f"{path}.".startswith(f"{name}.")

    for index, name in enumerate(wanted):
        if not any(covers(name, path) for path in leaves):
            raise RecipeError(
                f"the model returns no field `{name}`",
                fix=suggest(name, leaves),
                key=("outputs", index),
            )
    return {p: t for p, t in leaves.items() if not wanted or any(covers(n, p) for n in wanted)}
