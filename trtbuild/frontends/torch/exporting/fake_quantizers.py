"""Makes the fake-quantize modules from quantization-aware training exportable as Q/DQ nodes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

_QDQ_RANGES = ((-128, 127), (0, 255))


def make_traceable(model: Any) -> list[str]:
    """Freeze the model's fake quantizers, and return a warning if their observers were still on."""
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
    return ["the model's observers were still on, and were turned off"] if was_observing else []


def _forward(part: Any, frozen: Any, x: Any) -> Any:
    """Run the fake-quantize module `part`, or its exportable equivalent `frozen` while tracing.

    Untraced runs keep torch's implementation, so that the export is checked against the original.
    """
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return frozen(x) if is_traced else type(part).forward(part, x)


def _quantizing(scale: Any, zero: Any, low: int, high: int, axis: int | None) -> Any:
    """Return a fake-quantize function with fixed parameters.

    Q/DQ nodes always have 256 levels, so a narrower range is clamped first.
    """
    qdq_range = next(
        (each for each in _QDQ_RANGES if each[0] <= low and high <= each[1]), (low, high)
    )
    bounds = [(each - zero) * scale for each in (low, high)]
    scales, zeros = scale.tolist(), zero.tolist()

    def quantize(x: Any) -> Any:
        if (low, high) != qdq_range:
            shape = [-1 if index == (axis or 0) % x.dim() else 1 for index in range(x.dim())]
            x = x.clamp(*(each.reshape(shape) for each in bounds))
        if axis is None:
            return torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], *qdq_range)
        return torch.fake_quantize_per_channel_affine(x, scale, zero, axis % x.dim(), *qdq_range)

    return quantize
