"""Follows a model's calls into torch, with the module and the line that each comes from."""

from __future__ import annotations

import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from traceback import StackSummary
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import Adapter, module_path
from trtbuild.frontends.torch.exporting.translations import TranslationMode
from trtbuild.frontends.torch.guards import symbolic_builtins
from trtbuild.graph.origins import innermost_line
from trtbuild.records.graph import Origin

_INSIDE_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
CONVERSIONS = frozenset(
    """__array__ __bool__ __complex__ __contains__ __dlpack__ __float__ __index__ __int__ allclose
    equal is_nonzero item numpy tolist""".split()
)
"""The calls that give Python a value from a tensor's contents."""
_PRODUCTS = frozenset(
    """__matmul__ addmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    einsum linear matmul mm""".split()
)
_JITTER = 1e-6  # about what the order of a long fp32 sum changes
_DISPATCH = {
    torch.overrides.__file__,
    private.tensor_methods.__file__,
    symbolic_builtins.__file__,
    __file__,
}


@dataclass(frozen=True)
class TorchCall:
    name: str
    arguments: list[Any]
    """Positional and keyword arguments, with lists flattened."""
    result: Any
    caller: FrameType
    modules: dict[int, str]

    @property
    def is_torchs_own(self) -> bool:
        return self.caller.f_code.co_filename.startswith(_INSIDE_TORCH)

    def origin(self) -> Origin:
        """Valid only while the call is being observed."""
        frames = [self.caller]
        while frames[-1].f_back and not isinstance(frames[-1].f_locals.get("self"), Adapter):
            frames.append(frames[-1].f_back)
        owners = (self.modules.get(id(frame.f_locals.get("self"))) for frame in frames)
        return Origin(
            module=next((path for path in owners if path is not None), ""),
            line=innermost_line([(f.f_code.co_filename, str(f.f_lineno)) for f in frames[::-1]]),
        )


class WithContext(torch.nn.Module):
    """For a tracer: the model with `context` entered inside it, where its modes come first."""

    def __init__(self, adapter: Adapter, context: Callable[..., Any]) -> None:
        super().__init__()
        self.wrapped_model = adapter.wrapped_model
        self.run, self.context = adapter.named_outputs, context

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with (
            TranslationMode(),
            symbolic_builtins.kept_dynamic(self.wrapped_model),
            self.context(*tensors),
        ):
            return tuple(self.run(*tensors).values())


class CallObserver(TorchFunctionMode):
    def __init__(self, adapter: Adapter, observe: Callable[[TorchCall], None]) -> None:
        super().__init__()
        self.modules = module_paths(adapter)
        self.observe = observe

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        arguments = private.tree_leaves([args, kwargs or {}])
        self.observe(TorchCall(name, arguments, result, caller(), self.modules))
        return result


class ValueReplayer(TorchFunctionMode):
    """Notes the Python values that a first run takes from tensors, and gives them to a second."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[tuple[Any, ...], deque[Any]] = defaultdict(deque)
        self.is_first_run = True

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") not in CONVERSIONS:
            return function(*args, **kwargs or {})
        answers = self.answers[function, caller().f_code, caller().f_lineno]
        if self.is_first_run or not answers:
            answers.append(function(*args, **kwargs or {}))
        return answers[-1] if self.is_first_run else answers.popleft()


class RoundingPerturber(TorchFunctionMode):
    """Changes the last digits of each product, as a runtime that sums in another order does."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        return self.jittered(result) if getattr(function, "__name__", "") in _PRODUCTS else result

    def jittered(self, tensor: Any) -> Any:
        if not tensor.is_floating_point():
            return tensor
        noise = _JITTER * torch.randn(tensor.shape, generator=self.generator)
        return (tensor * (1 + noise)).to(tensor.dtype)


def module_paths(adapter: Adapter) -> dict[int, str]:
    return {id(module): module_path(path) for path, module in adapter.named_modules()}


def keeping_every_frame() -> AbstractContextManager[Any]:
    """torch.export keeps only the frames named `forward`, so a helper's lines would be lost."""

    def model_frames(_: Any, stack: StackSummary) -> StackSummary:
        inside = dropwhile(lambda frame: frame.name != "forward", stack)
        return StackSummary.from_list(f for f in inside if not f.filename.startswith(_INSIDE_TORCH))

    return mock.patch(private.FRAME_FILTER, model_frames, create=True)


def caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in _DISPATCH:
        frame = frame.f_back
    return frame
