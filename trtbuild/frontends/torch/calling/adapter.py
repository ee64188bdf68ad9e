"""Presents any call of a module as one that takes tensors in order and returns a flat tuple."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from trtbuild.errors import RecipeError
from trtbuild.frontends.torch.calling.arguments import ArgumentBinder, FilledTensor, find_method
from trtbuild.frontends.torch.calling.buffers import StateBuffer
from trtbuild.frontends.torch.calling.devices import RedirectToCpu
from trtbuild.frontends.torch.calling.outputs import named
from trtbuild.frontends.torch.exporting.translations import TranslationMode
from trtbuild.frontends.torch.guards import symbolic_builtins
from trtbuild.recipe.schema.model import Outputs

_HOOK_TABLES = [name for name in vars(torch.nn.Module()) if "hooks" in name]


@dataclasses.dataclass(frozen=True)
class Invocation:
    """How the recipe calls the model."""

    inputs: Sequence[str]
    outputs: Outputs = ()
    method: str | None = None
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    buffers: Sequence[StateBuffer] = ()
    convert: Callable[[Any], Any] | None = None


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
    def __init__(self, module: Any, invocation: Invocation) -> None:
        super().__init__()
        self.wrapped_model = module
        self.redirects_to_cpu = False
        """Redirecting slows every op, so it is on only for a model that was seen to need it."""
        self.eval()
        self.has_scripts = any(isinstance(m, torch.jit.ScriptModule) for m in module.modules())
        held = {buffer.name for buffer in invocation.buffers}
        names = [*invocation.inputs, *invocation.constants]
        arguments = ArgumentBinder(
            find_method(module, invocation.method),
            f"{invocation.method or 'forward'}()",
            [name for name in names if name not in held],
        )
        plain = (part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule))
        states = [(part, _attributes(vars(part))) for part in plain]
        tables = (vars(part).get(name, {}) for part, _ in states for name in _HOOK_TABLES)
        hooks = [(table, set(table)) for table in tables]
        # These are hidden from the exporters, which walk every attribute.
        self._states, self._call = lambda: states, lambda: (invocation, arguments)
        self._hooks = lambda: hooks

    @contextmanager
    def in_initial_state(self) -> Iterator[None]:
        """What one run caches on a module must reach neither a trace nor, from it, a later run."""
        self._restore()
        try:
            with inference():
                yield
        finally:
            self._restore()

    def remove_new_hooks(self) -> None:
        """A model that has forgotten installing its hooks would install them a second time."""
        for table, original in self._hooks():
            for key in table.keys() - original:
                del table[key]

    def _restore(self) -> None:
        self.remove_new_hooks()
        for part, attributes in self._states():
            vars(part).clear()
            vars(part).update(_attributes(attributes))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with TranslationMode(), symbolic_builtins.kept_dynamic(self.wrapped_model):
            return tuple(self.named_outputs(*tensors).values())

    def named_outputs(self, *tensors: Any) -> dict[str, Any]:
        result, states = self.call(tensors)
        invocation = self._call()[0]
        outputs = named(result, invocation.outputs, invocation.inputs)
        for buffer in invocation.buffers:
            if buffer.output in outputs:
                raise RecipeError(
                    f"the model has an output `{buffer.output}` already",
                    fix=f"give the next value of `{buffer.name}` a name of its own",
                    key=("state", buffer.name),
                )
        return outputs | states

    def call(self, tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """What the method returns, and the next value of each buffer that is state."""
        (invocation, arguments), model = self._call(), self.wrapped_model
        values = dict(zip(invocation.inputs, tensors, strict=True))
        for name, value in invocation.constants.items():
            if isinstance(value, FilledTensor):
                values[name] = value.beside(values)
            else:  # a model may write to its arguments
                values[name] = value.clone() if torch.is_tensor(value) else copy.deepcopy(value)
        try:
            for buffer in invocation.buffers:
                buffer.put(model, values.pop(buffer.name).clone())
            positional, keywords = arguments.bind(values)
            with RedirectToCpu() if self.redirects_to_cpu else nullcontext():
                result = find_method(model, invocation.method)(*positional, **keywords)
            result = invocation.convert(result) if invocation.convert else result
            return result, {buffer.output: buffer.take(model) for buffer in invocation.buffers}
        finally:
            for buffer in invocation.buffers:
                buffer.put(model, None)


def _attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: copy.copy(v) if type(v) in (dict, list, deque) else v for k, v in attributes.items()}
