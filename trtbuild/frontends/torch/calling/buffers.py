"""A buffer that is `state` becomes an input, and its next value an output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trtbuild.errors import ModelError, RecipeError, suggest
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.outputs import leaves


@dataclass(frozen=True)
class StateBuffer:
    name: str
    """A dotted path, which may end inside a list, a tuple or a dict: `lstm.hidden.0`."""
    output: str

    def release(self, model: Any) -> Any:
        """Return its value and leave a plain attribute, which the exporters let a model assign."""
        *outer, last = self.name.split(".")
        owner = _at(model, outer)
        if isinstance(owner, torch.jit.ScriptModule):
            raise RecipeError(
                f"`{self.name}` is inside a TorchScript module, where nothing can feed it",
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
                f"after a call, `{self.name}` is a {type(value).__name__} and no tensor",
                key=("state", self.name),
            )
        return value


def find(model: Any, name: str, output: str, inputs: list[str]) -> StateBuffer:
    if name not in (known := dict(candidates(model))):
        usual = [*inputs, *(path for path, value in known.items() if value is not None)]
        raise RecipeError(
            f"the model has no input and no buffer `{name}`",
            fix=suggest(name, usual),
            key=("state", name),
        )
    return StateBuffer(name, output)


def candidates(model: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor that a module holds, and each attribute that is None and may come to hold one."""
    yield from model.named_buffers(remove_duplicate=False)
    for path, module in model.named_modules():
        is_script = isinstance(module, torch.jit.ScriptModule)
        own = {} if is_script else vars(module) | vars(module).get(private.BUFFERS, {})
        frozen = {n: p for n, p in module.named_parameters(recurse=False) if not p.requires_grad}
        for name, attribute in (own | frozen).items():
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
    """Containers are copied, since the model may have returned the one that it holds."""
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
