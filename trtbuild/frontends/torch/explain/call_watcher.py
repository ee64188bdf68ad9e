"""Intercepts a model's calls to torch functions, and finds the module and line of each call."""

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
from trtbuild.frontends.torch.calling.adapter import Adapter, made_exportable, module_path
from trtbuild.frontends.torch.exporting import custom_ops
from trtbuild.frontends.torch.guards import symbolic_builtins
from trtbuild.graph.origins import innermost_line
from trtbuild.records.graph import Origin

_INSIDE_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
CONVERSIONS = frozenset(
    """__array__ __bool__ __complex__ __contains__ __dlpack__ __float__ __index__ __int__ allclose
    equal is_nonzero item numpy tolist""".split()
)
"""The methods that turn a tensor's contents into a Python value."""
_MATMULS_AND_CONVOLUTIONS = frozenset(
    """__matmul__ addmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    einsum linear matmul mm""".split()
)
_PERTURBATION = 1e-6  # Reordering a long fp32 sum changes it by about this much.
_DISPATCH = {
    torch.overrides.__file__,
    private.tensor_methods.__file__,
    symbolic_builtins.__file__,
    custom_ops.__file__,
    __file__,
}


@dataclass(frozen=True)
class TorchCall:
    """Describes one call of a torch function by the model."""

    name: str
    arguments: list[Any]
    """Positional and keyword arguments, with lists flattened."""
    result: Any
    caller: FrameType
    modules: dict[int, str]

    @property
    def is_from_torch(self) -> bool:
        return self.caller.f_code.co_filename.startswith(_INSIDE_TORCH)

    def origin(self) -> Origin:
        """Return the module and source line that made the call.

        This reads the live stack, so it works only while the call is being observed.
        """
        frames = [self.caller]
        while frames[-1].f_back and not isinstance(frames[-1].f_locals.get("self"), Adapter):
            frames.append(frames[-1].f_back)
        owners = (self.modules.get(id(frame.f_locals.get("self"))) for frame in frames)
        return Origin(
            module=next((path for path in owners if path is not None), ""),
            line=innermost_line([(f.f_code.co_filename, str(f.f_lineno)) for f in frames[::-1]]),
        )


class WithContext(torch.nn.Module):
    """Wraps a model so that its forward() runs inside the context manager `context(*inputs)`.

    This lets a TorchFunctionMode be entered after tracing has begun, so that it sees each torch
    call before the tracer does.
    """

    def __init__(self, adapter: Adapter, context: Callable[..., Any]) -> None:
        super().__init__()
        self.wrapped_model = adapter.wrapped_model
        self.run, self.context = adapter.named_outputs, context

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with (
            made_exportable(self.wrapped_model),
            self.context(*tensors),
            custom_ops.traced_through(),
        ):
            return tuple(self.run(*tensors).values())


class CallObserver(TorchFunctionMode):
    """Passes each torch call to `observe`, after running it."""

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
    """Records the Python values that a first run reads from tensors, and replays them later.

    This lets torch.export, whose tensors hold no data, get past a call such as `.item()`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[tuple[Any, ...], deque[Any]] = defaultdict(deque)
        self.is_first_run = True

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") not in CONVERSIONS:
            return function(*args, **kwargs or {})
        values = self.values[function, caller().f_code, caller().f_lineno]
        if self.is_first_run or not values:
            values.append(function(*args, **kwargs or {}))
        return values[-1] if self.is_first_run else values.popleft()


class RoundingPerturber(TorchFunctionMode):
    """Adds tiny noise to each matmul and convolution result, to imitate fp32 rounding errors."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        return (
            self.perturbed(result)
            if getattr(function, "__name__", "") in _MATMULS_AND_CONVOLUTIONS
            else result
        )

    def perturbed(self, tensor: Any) -> Any:
        if not tensor.is_floating_point():
            return tensor
        noise = _PERTURBATION * torch.randn(tensor.shape, generator=self.generator)
        return (tensor * (1 + noise)).to(tensor.dtype)


class Float32Sums(TorchFunctionMode):
    """Accumulates each `cumsum` in float32, as onnxruntime does. torch on a CPU uses float64."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.cumsum, torch.Tensor.cumsum) and result.dtype == torch.float32:
            given = dict(zip(("input", "dim"), args, strict=False)) | (kwargs or {})
            terms = given["input"].float().numpy(force=True)
            return torch.from_numpy(terms.cumsum(given.get("dim", given.get("axis"))))
        return result


def module_paths(adapter: Adapter) -> dict[int, str]:
    return {id(module): module_path(path) for path, module in adapter.named_modules()}


def keeping_every_frame() -> AbstractContextManager[Any]:
    """Make torch.export record all of the model's stack frames.

    By default it keeps only the frames named `forward`, which loses the lines of helper functions.
    """

    def model_frames(_: Any, stack: StackSummary) -> StackSummary:
        inside = dropwhile(lambda frame: frame.name != "forward", stack)
        return StackSummary.from_list(f for f in inside if not f.filename.startswith(_INSIDE_TORCH))

    return mock.patch(private.FRAME_FILTER, model_frames, create=True)


def caller() -> FrameType:
    """Return the stack frame that made the current torch call, skipping the dispatch code."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in _DISPATCH:
        frame = frame.f_back
    return frame
