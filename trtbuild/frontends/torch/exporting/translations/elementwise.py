"""Translates elementwise functions that the exporters lack, or get wrong at zero or extremes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trtbuild.frontends.torch.exporting.translations.registration import by_torch_name

_SHIFT = 6  # From this argument on, the asymptotic series are accurate to float32 precision.


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """Compute atan2. On the negative x axis the exporters give -pi, where torch gives pi."""
    angle = torch.where(input == 0, 0.0, (input / other).atan())
    return angle + torch.where(signbit(other), torch.where(signbit(input), -math.pi, math.pi), 0.0)


def signbit(input: Tensor) -> Tensor:
    """Return the sign bit. Negative zero is detected by its reciprocal, which is -inf."""
    return (input < 0) | (1 / input < 0)


def copysign(input: Tensor, other: Any) -> Tensor:
    if not torch.is_tensor(other):
        return input.abs() * math.copysign(1, other)
    return input.abs() * torch.where(signbit(other), -1.0, 1.0)


def hypot(input: Tensor, other: Tensor) -> Tensor:
    return (input * input + other * other).sqrt()


def fmax(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input > other) | _is_nan(other), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input < other) | _is_nan(other), input, other)


def _is_nan(input: Tensor) -> Tensor:
    """Test for NaN in any dtype. ONNX's IsNaN takes only floats."""
    return input.isnan() if input.is_floating_point() else input.float().isnan()


def remainder(input: Tensor, other: Any) -> Tensor | None:
    """Compute a remainder by a dynamic size, which the dynamo exporter rejects as a divisor."""
    return input % torch.full((), other) if isinstance(other, torch.SymInt) else None


def erfinv(input: Tensor) -> Tensor:
    """Compute erfinv by Winitzki's approximation and two steps of Newton's method."""
    logarithm = ((1 - input) * (1 + input)).log()
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    root = ((middle * middle - logarithm / 0.147).sqrt() - middle).relu().sqrt() * input.sign()
    for _ in range(2):
        step = (root.erf() - input) * (root * root).exp() * (math.sqrt(math.pi) / 2)
        # Beyond this limit, erf is too close to 1 for Newton's method.
        root = torch.where(input.abs() < 0.999, root - step, root)
    return root


def ndtri(input: Tensor) -> Tensor:
    return erfinv(2 * input - 1) * math.sqrt(2)


def lgamma(input: Tensor) -> Tensor:
    """Compute lgamma by Stirling's series at `x + _SHIFT`, and by reflection for negative x."""
    x = torch.where(input < 0, 1 - input, input)
    z, skipped = x + _SHIFT, sum((x + step).log() for step in range(_SHIFT))
    series = (1 / 12 - 1 / (360 * z * z)) / z + math.log(2 * math.pi) / 2
    value = (z - 0.5) * z.log() - z + series - skipped
    sine = (math.pi * (input - input.round())).sin().abs()
    return torch.where(input < 0, (math.pi / sine).log() - value, value)


def digamma(input: Tensor) -> Tensor:
    x = torch.where(input < 0, 1 - input, input)
    z, skipped = x + _SHIFT, sum(1 / (x + step) for step in range(_SHIFT))
    value = z.log() - 1 / (2 * z) - (1 / 12 - 1 / (120 * z * z)) / (z * z) - skipped
    tangent = (math.pi * (input - input.round())).tan()
    return torch.where(input < 0, value - math.pi / tangent, value)


def uniform_(input: Tensor, low: float = 0, high: float = 1, **options: Any) -> Tensor | None:
    return None if options else input.copy_(low + (high - low) * torch.rand_like(input))


TRANSLATIONS = by_torch_name(
    atan2, signbit, copysign, hypot, fmax, fmin, remainder, erfinv, ndtri, lgamma, digamma, uniform_
) | {torch.arctan2: atan2, torch.special.gammaln: lgamma, Tensor.__mod__: remainder}
