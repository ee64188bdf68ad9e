"""Translates integer arithmetic that an exporter would compute in floats, or round wrongly.

The dynamo exporter divides in float32, which is wrong from 2^24 on. The TorchScript exporter
rounds `//` and `>>` towards zero, which is wrong for negative numbers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtbuild.frontends.torch.exporting.translations.registration import by_torch_name, in_place


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor | None:
    if rounding_mode is None or torch.jit.is_tracing() or not _are_integers(input, other):
        return None
    dividend, divisor = _as_tensors(input, other)
    if rounding_mode == "floor":
        return dividend // divisor
    quotient = dividend.abs() // divisor.abs()
    return torch.where((dividend < 0) ^ (divisor < 0), -quotient, quotient)


def floor_divide(input: Any, other: Any) -> Tensor | None:
    if not _are_integers(input, other):
        return None
    if not torch.jit.is_tracing():  # The dynamo exporter rejects a Python number as the dividend.
        return None if torch.is_tensor(input) else torch.floor_divide(*_as_tensors(input, other))
    dividend, divisor = _as_tensors(input, other)
    # These are sizes, which shape inference must be able to follow.
    if not dividend.ndim and not divisor.ndim:
        return None
    return _floored(dividend, divisor)


def fmod(input: Any, other: Any) -> Tensor | None:
    """Compute an exact integer fmod. ONNX Runtime would compute it in float64."""
    quotient = div(input, other, rounding_mode="trunc")
    return None if quotient is None else input - quotient * other


def bitwise_right_shift(input: Any, other: Any) -> Tensor | None:
    """Compute `>>` as floor division by a power of two, in two steps if the power may overflow."""
    if not _are_integers(input, other):
        return None
    value, shift = _as_tensors(input, other)
    bits = torch.iinfo(value.dtype).bits
    if isinstance(other, int) and 0 <= other < bits - 1:
        return _floored(value, 1 << other)
    shift = torch.where(shift < 0, bits, shift.long().clamp(max=bits))
    powers = torch.tensor([1 << n for n in range(bits // 2 + 1)], dtype=value.dtype)
    half = _floored(shift, 2)
    for step in (half, shift - half):
        value = _floored(value, powers.index_select(0, step.reshape(-1)).reshape(step.shape))
    return value


def _floored(dividend: Tensor, divisor: Any) -> Tensor:
    """Floor-divide with `torch.div` or `//`, whichever the running exporter handles correctly."""
    if torch.jit.is_tracing():
        return torch.div(dividend, divisor, rounding_mode="floor")
    return dividend // divisor


def bitwise_left_shift(input: Any, other: Any) -> Tensor | None:
    """Replace `<<` with `torch.bitwise_left_shift`, which the dynamo exporter can translate."""
    if torch.jit.is_tracing() or not _are_integers(input, other):
        return None
    return torch.bitwise_left_shift(*_as_tensors(input, other))


def addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Tensor | None:
    is_exact = _are_integers(input, tensor1, tensor2, value)
    return input + value * tensor1 * tensor2 if is_exact else None


def _rounded(input: Any, **_: Any) -> Tensor | None:
    """Replace floor, ceil, trunc or round of integers with a copy. ONNX rounds only floats."""
    return input.clone() if _are_integers(input) else None


def _are_integers(*values: Any) -> bool:
    def is_integer(value: Any) -> bool:
        if not torch.is_tensor(value):
            return isinstance(value, int | torch.SymInt)
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)

    return any(map(torch.is_tensor, values)) and all(map(is_integer, values))


def _as_tensors(*pair: Any) -> list[Tensor]:
    """Return both operands in the dtype that torch would give the result."""
    tensors = list(filter(torch.is_tensor, pair))
    widest = [each for each in tensors if each.ndim] or tensors
    dtype = torch.promote_types(widest[0].dtype, widest[-1].dtype)
    return [
        each.to(dtype) if torch.is_tensor(each) else torch.full((), each, dtype=dtype)
        for each in pair
    ]


_ROUNDINGS = ("floor", "ceil", "trunc", "round")
TRANSLATIONS = (
    by_torch_name(div, floor_divide, fmod, bitwise_right_shift, bitwise_left_shift, addcmul)
    | {getattr(owner, name): _rounded for owner in (torch, Tensor) for name in _ROUNDINGS}
    | dict.fromkeys([torch.divide, Tensor.divide], div)
    | dict.fromkeys([Tensor.div_, Tensor.divide_], in_place(div))
    | dict.fromkeys([Tensor.floor_divide_, Tensor.__ifloordiv__], in_place(floor_divide))
    | {
        Tensor.fmod_: in_place(fmod),
        Tensor.__floordiv__: floor_divide,
        Tensor.__rfloordiv__: lambda divisor, dividend: floor_divide(dividend, divisor),
        Tensor.__rshift__: bitwise_right_shift,
        Tensor.__irshift__: in_place(bitwise_right_shift),
        Tensor.__lshift__: bitwise_left_shift,
        Tensor.__ilshift__: in_place(bitwise_left_shift),
    }
)
