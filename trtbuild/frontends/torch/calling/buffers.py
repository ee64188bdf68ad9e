"""Turns each buffer that the recipe lists under `state` into an input and an output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trtbuild.errors import ModelError, RecipeError, suggest
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.containers import leaves


@dataclass(frozen=True)
class StateBuffer:
    """Refers to a tensor on the model that carries state from one call to the next."""

    name: str
    """The buffer's dotted path. It may end inside a list, tuple or dict, as `lstm.hidden.0`
    does."""
    output: str

    def release(self, model: Any) -> Any:
        """Unregister this buffer from `model`, leaving a plain attribute, and return its value.

        The exporters let a model assign to a plain attribute, but not to a registered buffer.
        """
        *outer, last = self.name.split(".")
        owner = _at(model, outer)
        if isinstance(owner, torch.jit.ScriptModule):
            raise RecipeError(
                f"`{self.name}` is inside a TorchScript module, so it cannot be made an input",
                fix="build from the model's Python class, or an ONNX file that takes the state",
                key=("state", self.name),
            )
        value = _item(owner, last)
        if isinstance(owner, torch.nn.Module):
            delattr(owner, last)
        self.put(model, None)
        return value

    def put(self, model: Any, value: Any) -> None:
        _with_item(model, self.name.split("."), value)

    def take(self, model: Any) -> Any:
        if not torch.is_tensor(value := _at(model, self.name.split("."))):
            raise ModelError(
                f"after a call, `{self.name}` is a {type(value).__name__} and not a tensor",
                fix="keep a tensor in it after every call, or remove it from `state`",
                key=("state", self.name),
            )
        return value


def find(model: Any, name: str, output: str, inputs: list[str]) -> StateBuffer:
    """Return the state buffer called `name`, or raise RecipeError if the model has none."""
    if name not in (known := dict(candidates(model))):
        usual = [*inputs, *(path for path, value in known.items() if value is not None)]
        raise RecipeError(
            f"the model has no input and no buffer `{name}`",
            fix=suggest(name, usual),
            key=("state", name),
        )
    return StateBuffer(name, output)


def candidates(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each attribute that could hold state: a tensor, or None."""
    yield from model.named_buffers(remove_duplicate=False)
    for path, module in model.named_modules():
        is_script = isinstance(module, torch.jit.ScriptModule)
        attributes = {} if is_script else vars(module) | vars(module).get(private.BUFFERS, {})
        frozen = {n: p for n, p in module.named_parameters(recurse=False) if not p.requires_grad}
        for name, attribute in (attributes | frozen).items():
            if name not in (private.PARAMETERS, private.BUFFERS, private.MODULES):
                found = leaves(attribute, f"{path}.{name}".lstrip("."))
                yield from ((n, v) for n, v in found if v is None or torch.is_tensor(v))


def _at(holder: Any, path: list[str]) -> Any:
    for step in path:
        holder = _item(holder, step)
    return holder


def _item(holder: Any, step: str) -> Any:
    if isinstance(holder, Mapping):
        return holder[_key(holder, step)]
    is_index = step.isdecimal() and isinstance(holder, list | tuple)
    return holder[int(step)] if is_index else getattr(holder, step)


def _with_item(holder: Any, path: list[str], value: Any) -> Any:
    """Return `holder` with the item at `path` set to `value`.

    Lists, tuples and dicts are copied, since the model may have returned the same container as an
    output.
    """
    step, *rest = path
    if rest:
        value = _with_item(inner := _item(holder, step), rest, value)
        if value is inner:
            return holder
    if isinstance(holder, dict):
        return holder | {_key(holder, step): value}
    if hasattr(holder, "_replace"):
        return holder._replace(**{step: value})
    if isinstance(holder, list | tuple):
        return type(holder)([*holder[: int(step)], value, *holder[int(step) + 1 :]])
    setattr(holder, step, value)
    return holder


def _key(holder: Mapping[Any, Any], step: str) -> Any:
    return next(key for key in holder if str(key) == step)
