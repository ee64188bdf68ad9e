"""The modules that torch's quantization-aware training leaves in a model."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

_QDQ_RANGES = ((-128, 127), (0, 255))


def make_traceable(model: Any) -> list[str]:
    """Gives a warning if their ranges were still following the inputs."""
    found = [part for part in model.modules() if hasattr(part, "fake_quant_enabled")]
    was_observing = any(getattr(part, "observer_enabled", False) for part in found)
    for part in (each for each in found if hasattr(each, "zero_point")):
        part.disable_observer()
        settings = (
            part.scale.detach().clone(),
            part.zero_point.detach().round().int(),
            part.activation_post_process.quant_min,
            part.activation_post_process.quant_max,
            getattr(part, "ch_axis", -1) if part.scale.numel() > 1 else None,
        )
        frozen = _quantizing(*settings) if part.fake_quant_enabled else torch.clone
        part.forward = partial(_forward, part, frozen)
    return ["the model's observers were still on, and were turned off"] * was_observing


def _forward(part: Any, frozen: Any, x: Any) -> Any:
    """The reference stays torch's own, so the export is checked against that."""
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return frozen(x) if is_traced else type(part).forward(part, x)


def _quantizing(scale: Any, zero: Any, low: int, high: int, axis: int | None) -> Any:
    """Q/DQ nodes have 256 levels, so a narrower range is clamped first."""
    whole = next((each for each in _QDQ_RANGES if each[0] <= low and high <= each[1]), (low, high))
    bounds, numbers = (
        [(each - zero) * scale for each in (low, high)],
        (scale.tolist(), zero.tolist()),
    )

    def quantize(x: Any) -> Any:
        if (low, high) != whole:
            shape = [-1 if index == (axis or 0) % x.dim() else 1 for index in range(x.dim())]
            x = x.clamp(*(each.reshape(shape) for each in bounds))
        if axis is None:
            return torch.fake_quantize_per_tensor_affine(x, numbers[0][0], numbers[1][0], *whole)
        return torch.fake_quantize_per_channel_affine(x, scale, zero, axis % x.dim(), *whole)

    return quantize
