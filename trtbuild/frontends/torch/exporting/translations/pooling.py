"""Translates pooling, unpooling and fold so that they work with dynamic sizes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def adaptive_average(rank: int, input: Tensor, output_size: Any) -> Tensor | None:
    """Compute adaptive average pooling as one matmul per axis, by a matrix of averaging weights."""
    axes = _pooled_axes(rank, input, output_size)
    if len(axes) == rank and all(_divides(new, old) for _, old, new in axes):
        return None
    for axis, old, new in axes:
        window, position = torch.arange(new)[None], torch.arange(old)[:, None]
        inside = ((position + 1) * new > window * old) & (position * new < (window + 1) * old)
        weights = inside.to(input.dtype)
        input = (input.transpose(axis, -1) @ (weights / weights.sum(0))).transpose(axis, -1)
    return input.contiguous()


def adaptive_max(rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Max-pool one axis at a time, starting with the last."""
    area = input.shape[-rank:]
    positions = None
    if return_indices:
        positions = torch.arange(math.prod(area)).reshape(area).expand_as(input)
    for axis, old, new in reversed(_pooled_axes(rank, input, output_size)):
        windows = _windows(input.transpose(axis, -1), old, new)
        input = windows.amax(-1).transpose(axis, -1)
        # torch returns the first of equal values, which ArgMax does not guarantee.
        if positions is not None:
            losers = (windows < windows.amax(-1, keepdim=True)).long() * math.prod(area)
            positions = (_windows(positions.transpose(axis, -1), old, new) + losers).amin(-1)
            positions = positions.transpose(axis, -1)
    return input.contiguous() if positions is None else (input.contiguous(), positions.contiguous())


def max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    if output_size is None:
        windows = (
            _per_axis(value, rank) for value in (kernel_size, stride or kernel_size, padding)
        )
        sizes = zip(input.shape[-rank:], *windows, strict=True)
        output_size = [(size - 1) * step + kernel - 2 * pad for size, kernel, step, pad in sizes]
    leading, area = input.shape[:-rank], list(output_size)[-rank:]
    empty = input.new_zeros(*leading, math.prod(area))
    filled = empty.scatter(-1, indices.flatten(-rank), input.flatten(-rank))
    return filled.reshape(*leading, *area)


def fold(
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    """Compute fold as a transposed convolution with one-hot kernels."""
    size, kernel, dilation, padding, stride = (
        _per_axis(value, 2) for value in (output_size, kernel_size, dilation, padding, stride)
    )
    taps = kernel[0] * kernel[1]
    blocks = [
        (size[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1
        for i in range(2)
    ]
    kernels = torch.eye(taps, dtype=input.dtype).reshape(taps, 1, *kernel)
    summed = F.conv_transpose2d(
        input.reshape(-1, taps, *blocks), kernels, stride=stride, dilation=dilation
    )
    # Add the border that no patch covers.
    summed = F.pad(summed, (0, stride[1] - 1, 0, stride[0] - 1))
    summed = summed.narrow(2, padding[0], size[0]).narrow(3, padding[1], size[1])
    return summed.reshape(*input.shape[:-2], input.shape[-2] // taps, *size)


def _windows(input: Tensor, old: Any, new: Any) -> Tensor:
    """Gather the adaptive pooling windows of the last axis, which is pooled from `old` to `new`.

    The result has shape [..., new, window]. Shorter windows repeat their last element.
    """
    if isinstance(new, int) and new == 1:
        return input.unsqueeze(-2)
    window, longest = torch.arange(new)[:, None], (old + new - 1) // new + 1
    ends = window * old, (window + 1) * old - 1
    first, last = (torch.div(end, new, rounding_mode="trunc") for end in ends)
    return input[..., torch.minimum(first + torch.arange(longest), last)]


def _pooled_axes(rank: int, input: Tensor, output_size: Any) -> list[tuple[int, Any, Any]]:
    """Return each pooled axis, with its input size and its output size."""
    pairs = zip(range(input.dim() - rank, input.dim()), _per_axis(output_size, rank), strict=True)
    return [(axis, input.shape[axis], new) for axis, new in pairs if new is not None]


def _per_axis(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * rank if len(values) == 1 else values


def _divides(new: Any, old: Any) -> bool:
    """Return whether `new` is known to divide `old`. During a trace, only static sizes are ints."""
    return isinstance(new, int) and (new == 1 or (isinstance(old, int) and old % new == 0))


def average(rank: int, input: Tensor, *args: Any, **options: Any) -> Tensor | None:
    """Average-pool with `divisor_override`, which the exporters ignore."""
    names = (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    )
    given = dict(zip(names, args, strict=False)) | options
    if not (divisor := given.pop("divisor_override", None)) or given.get("ceil_mode"):
        return None
    means = getattr(F, f"avg_pool{rank}d")(input, **given | {"count_include_pad": True})
    return means * (math.prod(_per_axis(given["kernel_size"], rank)) / divisor)


def max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """Pool a dynamic shape as an image of one row, since torch's own max_pool1d freezes it."""
    if return_indices or not any(isinstance(size, torch.SymInt) for size in input.shape):
        return None
    kernel, step, pad, spacing = (
        _per_axis(value, 1)[0] for value in (kernel_size, stride or kernel_size, padding, dilation)
    )
    row = input.unsqueeze(-2)
    return F.max_pool2d(row, (1, kernel), (1, step), (0, pad), (1, spacing), ceil_mode).squeeze(-2)


TRANSLATIONS: dict[Any, Any] = {F.fold: fold, aten.col2im.default: fold}
TRANSLATIONS |= dict.fromkeys((F.max_pool1d, torch.max_pool1d), max_pool1d)
for _rank in (1, 2, 3):
    _average, _max = f"adaptive_avg_pool{_rank}d", f"adaptive_max_pool{_rank}d"
    TRANSLATIONS |= {
        getattr(F, f"avg_pool{_rank}d"): partial(average, _rank),
        getattr(F, _average): partial(adaptive_average, _rank),
        getattr(aten, _average).default: partial(adaptive_average, _rank),
        getattr(F, _max): partial(adaptive_max, _rank),
        getattr(F, f"{_max}_with_indices"): partial(adaptive_max, _rank, return_indices=True),
        getattr(aten, _max).default: partial(adaptive_max, _rank, return_indices=True),
        getattr(F, f"max_unpool{_rank}d"): partial(max_unpool, _rank),
    }
