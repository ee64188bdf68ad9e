"""Wraps any call of a torch module so that it takes positional tensors and returns a flat tuple."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from trtbuild.errors import RecipeError
from trtbuild.frontends.torch.calling import tensor_caches
from trtbuild.frontends.torch.calling.arguments import (
    ArgumentBinder,
    FilledTensor,
    find_method,
    refuse_plain_constants,
)
from trtbuild.frontends.torch.calling.buffers import StateBuffer
from trtbuild.frontends.torch.calling.devices import RedirectToCpu
from trtbuild.frontends.torch.calling.outputs import named
from trtbuild.frontends.torch.exporting import custom_ops
from trtbuild.frontends.torch.exporting.translations import TranslationMode
from trtbuild.frontends.torch.guards import symbolic_builtins
from trtbuild.recipe.schema.model import Outputs

_HOOK_TABLES = [name for name in vars(torch.nn.Module()) if "hooks" in name]


@dataclasses.dataclass(frozen=True)
class Invocation:
    """Describes how to call the model: the method, its inputs and constants, and the outputs."""

    inputs: Sequence[str]
    outputs: Outputs = ()
    method: str | None = None
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    buffers: Sequence[StateBuffer] = ()
    convert: Callable[[Any], Any] | None = None
    containers: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def module_path(path: str) -> str:
    """Return a module's dotted path without the prefix that `Adapter` adds."""
    return path.removeprefix("wrapped_model").lstrip(".")


@contextmanager
def inference() -> Iterator[None]:
    """Turn off gradients and nn.TransformerEncoder's fast path inside the block.

    The fast path writes zeros at padded positions. An exported graph never takes that path, so the
    torch run that it is compared with must not take it either.
    """
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def made_exportable(model: Any) -> Iterator[None]:
    """Run the model's code in a form that a tracer can follow, inside the block."""
    with (
        tensor_caches.restored(model),
        symbolic_builtins.kept_dynamic(model),
        _einsum_in_written_order(),
        TranslationMode(),
    ):
        yield


def _einsum_in_written_order() -> AbstractContextManager[object]:
    """Keep torch.einsum from asking opt_einsum for an order, which would freeze every size."""
    if torch.compiler.is_dynamo_compiling():
        return nullcontext()
    return torch.backends.opt_einsum.flags(enabled=False)


class Adapter(torch.nn.Module):
    """Wraps the user's module in the flat signature that the exporters need."""

    def __init__(self, module: Any, invocation: Invocation) -> None:
        super().__init__()
        self.wrapped_model = module
        self.redirects_to_cpu = False
        """Whether to run `.cuda()` code on the CPU. This slows every op, so it starts off."""
        self.eval()
        self.has_scripts = any(isinstance(m, torch.jit.ScriptModule) for m in module.modules())
        buffer_names = {buffer.name for buffer in invocation.buffers}
        names = [*invocation.inputs, *invocation.constants]
        arguments = ArgumentBinder(
            find_method(module, invocation.method),
            f"{invocation.method or 'forward'}()",
            [name for name in names if name not in buffer_names],
            invocation.containers,
        )
        plain = (part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule))
        states = [(part, _copy_attributes(vars(part))) for part in plain]
        tables = (vars(part).get(name, {}) for part, _ in states for name in _HOOK_TABLES)
        hooks = [(table, set(table)) for table in tables]
        # Lambdas hide these values from the exporters, which walk every attribute.
        self._states, self._call = lambda: states, lambda: (invocation, arguments)
        self._hooks = lambda: hooks

    @contextmanager
    def in_initial_state(self) -> Iterator[None]:
        """Reset the modules' attributes and hooks before and after the block.

        Otherwise a value that one run caches on a module would leak into a trace, and fake tensors
        from a trace would leak into later runs.
        """
        self._restore()
        try:
            with inference():
                yield
        finally:
            self._restore()

    def remove_new_hooks(self) -> None:
        """Remove the hooks that the model has registered since it was loaded.

        After its attributes are reset, the model would otherwise register them a second time.
        """
        for table, original in self._hooks():
            for key in table.keys() - original:
                del table[key]

    def _restore(self) -> None:
        self.remove_new_hooks()
        for part, attributes in self._states():
            vars(part).clear()
            vars(part).update(_copy_attributes(attributes))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with made_exportable(self.wrapped_model), custom_ops.traced_through():
            return tuple(self.named_outputs(*tensors).values())

    def named_outputs(self, *tensors: Any) -> dict[str, Any]:
        invocation = self._call()[0]
        try:
            result, states = self.call(tensors)
        except Exception:
            if not (torch.compiler.is_exporting() or torch.jit.is_tracing()):
                refuse_plain_constants(invocation.constants, partial(self._call_with, tensors))
            raise
        outputs = named(result, invocation.outputs, invocation.inputs)
        for buffer in invocation.buffers:
            if buffer.output in outputs:
                raise RecipeError(
                    f"the model has an output `{buffer.output}` already, so the next value of the "
                    f"state `{buffer.name}` cannot take that name",
                    fix=f"write another name under `state`, as in `{buffer.name}: NEW_NAME`",
                    key=("state", buffer.name),
                )
        return outputs | states

    def call(self, tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """Call the model, and return its result and the next value of each state buffer."""
        return self._call_with(tensors, self._call()[0].constants)

    def bound(self, tensors: Sequence[Any]) -> tuple[Callable[..., Any], Any, Any]:
        """Return the model's own method and its arguments, for a call with no wrapper around it."""
        (invocation, arguments), model = self._call(), self.wrapped_model
        values = self._by_name(tensors, invocation.constants)
        for buffer in invocation.buffers:
            buffer.put(model, values.pop(buffer.name))
        return find_method(model, invocation.method), *arguments.bind(values)

    def _by_name(self, tensors: Sequence[Any], constants: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(zip(self._call()[0].inputs, tensors, strict=True))
        for name, value in constants.items():
            if isinstance(value, FilledTensor):
                values[name] = value.sized_for(values)
            else:  # Copy the value, since a model may modify its arguments.
                values[name] = value.clone() if torch.is_tensor(value) else copy.deepcopy(value)
        return values

    def _call_with(
        self, tensors: Sequence[Any], constants: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        (invocation, arguments), model = self._call(), self.wrapped_model
        values = self._by_name(tensors, constants)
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


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: copy.copy(v) if type(v) in (dict, list, deque) else v for k, v in attributes.items()}
