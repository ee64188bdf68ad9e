"""Times the torch model on the GPU, eager and compiled, to show whether its plan is worth it."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from trtbuild import progress
from trtbuild.errors import MachineError, ModelError, first_line
from trtbuild.frontends.torch.calling.adapter import inference
from trtbuild.frontends.torch.calling.gpu import GpuCopy
from trtbuild.recipe.precision import Precision
from trtbuild.records.latency import TorchTiming

_DTYPES = {Precision.FP32: "float32", Precision.BF16: "bfloat16"}
_WARM_UP_CALLS, _TIMED_CALLS = 5, 50


def require_cuda() -> None:
    if not torch.cuda.is_available():
        raise MachineError(
            "timing the torch model needs a GPU that torch can use",
            fix="install a CUDA build of torch, or leave out `--against torch`",
        )


def time_model(
    model: GpuCopy, calls: Sequence[Sequence[Any]], precision: Precision
) -> list[TorchTiming]:
    """Return the time of each call, with the model cast to the plan's float precision."""
    name = _DTYPES.get(precision, "float16")
    dtype, module = getattr(torch, name), model.adapter.wrapped_model
    module.to(dtype)
    timings = []
    with inference(), model.device:
        for tensors in progress.track("timing the torch model", calls):
            moved = [t.to(model.device, dtype if t.is_floating_point() else None) for t in tensors]
            method, args, kwargs = model.adapter.bound(moved)
            try:
                eager = _median_ms(partial(method, *args, **kwargs))
            except Exception as error:
                raise ModelError(
                    f"the torch model fails on the GPU in {name}: {first_line(error)}",
                    fix="leave out `--against torch`",
                ) from error
            timing = TorchTiming(dtype=name, eager_ms=eager)
            torch.compiler.reset()  # Otherwise torch stops compiling after eight shapes.
            compiled = torch.compile(method, mode="reduce-overhead", dynamic=False)
            try:
                found = {"compiled_ms": _median_ms(partial(compiled, *args, **kwargs))}
                timings.append(timing.model_copy(update=found))
            except Exception as error:  # torch.compile may lack a compiler, or support for an op.
                timings.append(timing.model_copy(update={"compile_error": first_line(error)}))
    return timings


def _median_ms(call: Callable[[], object]) -> float:
    """Queue calls back to back, as a plan's are timed, and return the median time between them."""
    for _ in range(_WARM_UP_CALLS):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_CALLS + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))
