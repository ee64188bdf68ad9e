"""Traces through the `torch.library` ops whose body is Python, which no exporter can translate."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.exporting import OPSET

# The exporters translate the ops of these namespaces themselves.
_BUILT_IN = frozenset("aten onnx onnx_symbolic prims quantized_decomposed torchvision".split())
_CPU_KEYS = ("CPU", "CompositeExplicitAutograd")


def traced_through() -> AbstractContextManager[Any]:
    """Return a context in which calling a custom op runs its Python body, for a tracer to see.

    Enter it after any other TorchFunctionMode, so that those see the calls inside the body.
    """
    return nullcontext() if torch.compiler.is_dynamo_compiling() else _Inlining()


def is_custom(op: Any) -> bool:
    return isinstance(op, private.OpOverload) and op.namespace not in _BUILT_IN


def has_symbolic(op: Any) -> bool:
    """Return whether `register_custom_op_symbolic` has said how to write this op in ONNX."""
    return bool(private.symbolics.is_registered_op(getattr(op, private.SCHEMA).name, OPSET))


def is_inside_symbolic(frame: FrameType) -> bool:
    """Return whether a stack frame is inside an autograd.Function that has a `symbolic` method."""
    bodies = (inspect.unwrap(kind.forward) for kind in functions_with_symbolic())
    codes = {getattr(body, "__code__", None) for body in bodies}
    return any(each.f_code in codes for each, _ in walk_stack(frame))


def functions_with_symbolic() -> list[Any]:
    """Return every autograd.Function that says how to write it in ONNX."""
    return [kind for kind in _subclasses(torch.autograd.Function) if hasattr(kind, "symbolic")]


def _subclasses(kind: Any) -> set[Any]:
    return {each for child in kind.__subclasses__() for each in (child, *_subclasses(child))}


class _Inlining(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and (body := _body(function)):
            try:
                with self:
                    return body(*args, **kwargs)
            except Exception:  # A kernel cannot run on traced tensors. The op is reported later.
                pass
        return function(*args, **kwargs)


def _body(function: Any) -> Callable[..., Any] | None:
    """Return the Python function that computes a custom op on a CPU, or None if there is none."""
    op = function
    if isinstance(op, private.OpOverloadPacket) and len(op.overloads()) == 1:
        op = getattr(op, op.overloads()[0])
    if not is_custom(op) or (torch.jit.is_tracing() and has_symbolic(op)):
        return None
    if definition := private.custom_op_definitions.get(op.name()):
        kernels = getattr(definition, private.KERNELS)
        return kernels.get("cpu") or kernels.get(None)
    if any(f"{op.name().replace('::', '/')}/{key}" in private.python_kernels for key in _CPU_KEYS):
        keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
        return partial(torch.library.get_kernel(op, "CPU").call_boxed, keys)
    return None
