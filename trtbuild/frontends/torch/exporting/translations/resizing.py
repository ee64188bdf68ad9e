"""Translates `F.interpolate` where its `scale_factor` is computed from a dynamic size.

torch's resize ops take that factor as a plain number, which would freeze it. Passing the output's
`size` instead is not the same: torch then samples with the ratio of the two sizes, which differs
from the factor whenever the output size was rounded down. TensorRT does just that with an ONNX
Resize whose scales are computed, so here each axis is resampled with a gather.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtbuild.frontends.torch.exporting.translations.pooling import adaptive_average
from trtbuild.frontends.torch.exporting.translations.ratios import ratio_of
from trtbuild.frontends.torch.guards.assumptions import assume

_RADII = {"linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}
_NEAREST_OFFSETS = {"nearest": 0.0, "nearest-exact": 0.5}
_SMALL_IMAGE = 128
"""Up to this height plus width, torch's nearest kernel ignores the factor of an axis whose size is
kept or doubled."""
_SLACK = 5e-7
"""A graph computes the factor in float32, so a product that should be a whole number may fall just
short of it. Each is enlarged by this fraction before it is rounded down."""


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    rank = input.dim() - 2
    factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * rank
    if any(isinstance(each, torch.SymInt | torch.SymFloat) for each in factors):
        size = [_scaled(old, each) for old, each in zip(input.shape[2:], factors, strict=True)]
        if not (align_corners or recompute_scale_factor or mode == "area"):
            return resample(input, size, factors, mode, antialias=antialias)
        if mode != "area":
            return F.interpolate(input, size, None, mode, align_corners, antialias=antialias)
    return adaptive_average(rank, input, size) if mode == "area" and size is not None else None


def _scaled(size: Any, factor: Any) -> Any:
    """Return `size * factor` rounded down, which is the length of the resized axis.

    The graph computes this exactly, but torch uses float64, in which `49 * (1 / 49)` rounds down to
    0. So this records the assumption that the two agree, and the export is checked at a size where
    they do not, if the profile has one.
    """
    exact = size * factor
    if not isinstance(exact, torch.SymFloat):
        return math.floor(exact)
    if ratio := ratio_of(factor):
        scaled = size * ratio[0] // ratio[1]
        assume(scaled == math.floor(exact))
        return scaled
    assume(math.floor(exact) == math.floor(exact * (1 + 2 * _SLACK)))
    return math.floor(exact * (1 + _SLACK))


def resample(input: Tensor, size: Any, factors: Any, mode: str, *, antialias: bool) -> Any:
    """Resize to `size`, with output pixels `1 / factor` apart. Return None for an unknown mode."""
    if mode not in _RADII and mode not in _NEAREST_OFFSETS:
        return None
    for axis, new, factor in reversed(list(zip(range(2, input.dim()), size, factors, strict=True))):
        old = input.shape[axis]
        above, below = (torch.full((), each).float() for each in ratio_of(factor) or (factor, 1))
        spacing = below / above
        places = torch.arange(new).float()
        is_same, is_double = (torch.full((), new) == torch.full((), n * old) for n in (1, 2))
        if mode == "nearest" and len(size) == 2:
            is_small = torch.full((), size[0] + size[1]) <= _SMALL_IMAGE
            spacing = torch.where(is_small & is_double, 0.5, spacing)
            spacing = torch.where(is_small & is_same, 1.0, spacing)
        if mode in _NEAREST_OFFSETS:
            nearest = ((places + _NEAREST_OFFSETS[mode]) * spacing * (1 + _SLACK)).long()
            input = input.index_select(axis, _clamped(nearest, old))
            continue
        if antialias or mode != "bicubic":  # These kernels copy an axis that keeps its size.
            spacing = torch.where(is_same, 1.0, spacing)
        centres = (places + 0.5) * spacing - 0.5
        taps, weights = _filter(centres, spacing, old, _RADII[mode], antialias=antialias)
        rows = input[(*[slice(None)] * axis, _clamped(taps, old))]
        weights = weights[(..., *[None] * (input.dim() - axis - 1))]
        input = (rows * weights.to(input.dtype)).sum(axis + 1)
    return input


def _filter(
    centres: Tensor, spacing: Tensor, length: Any, radius: int, *, antialias: bool
) -> tuple[Tensor, Tensor]:
    """Return the input positions that each output pixel mixes, and their weights."""
    count = centres.shape[0]
    # Antialiasing widens the filter when it shrinks an axis.
    reach = torch.sym_max((radius * length + count - 1) // count, radius) if antialias else radius
    taps = centres.floor().long()[:, None] + (torch.arange(2 * reach) + 1 - reach)
    distance = (taps - centres[:, None]).abs()
    if antialias:
        distance = distance / spacing.clamp(min=1)
    weights = (
        _cubic(distance, -0.5 if antialias else -0.75) if radius == 2 else (1 - distance).relu()
    )
    if antialias:
        weights = weights * (taps == _clamped(taps, length))
        weights = weights / weights.sum(1, keepdim=True)
    return taps, weights


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Return the weight of bicubic interpolation (Keys' kernel) at each distance."""
    x = distance.clamp(max=2)
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    return torch.where(x < 1, near, a * (((x - 5) * x + 8) * x - 4))


def _clamped(positions: Tensor, length: Any) -> Tensor:
    return torch.minimum(positions.clamp(min=0), torch.full((), length - 1))


TRANSLATIONS = {F.interpolate: interpolate}
