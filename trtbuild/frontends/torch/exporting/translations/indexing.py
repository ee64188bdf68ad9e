"""Translates indexing functions that the exporters lack, or that would freeze a dynamic size."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from trtbuild.frontends.torch.exporting.translations.registration import by_torch_name

aten = torch.ops.aten


def roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor | None:
    """Compute `torch.roll` as a gather, so that the shifts may depend on a dynamic size."""
    shifts = shifts if isinstance(shifts, tuple | list) else [shifts]
    if dims is None or all(isinstance(each, int) for each in shifts):
        return None
    for shift, dim in zip(shifts, dims if isinstance(dims, tuple | list) else [dims], strict=True):
        length = input.shape[dim]
        positions = (torch.arange(length) - shift) % torch.full((), length)
        input = input.index_select(dim, positions)
    return input


def _shift_spectrum(sign: int, input: Tensor, dim: Any = None) -> Tensor | None:
    dims = list(range(input.dim())) if dim is None else [dim] if isinstance(dim, int) else dim
    return roll(input, [sign * (input.shape[each] // 2) for each in dims], dims)


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.flatten()[indices.flatten()]
    input, indices = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows = (input[..., 0] + indices[..., 0]).shape
    positions = torch.where(indices < 0, indices + input.shape[-1], indices)
    return input.expand(*rows, -1).gather(-1, positions.expand(*rows, -1)).movedim(-1, dim)


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return input.flatten().index_put([index.flatten()], source.flatten(), accumulate).view_as(input)


def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    matrices = input.movedim((dim1, dim2), (-2, -1))
    rows, columns = torch.arange(matrices.shape[-2])[:, None], torch.arange(matrices.shape[-1])
    positions = torch.minimum(rows, columns).clamp(max=src.shape[-1] - 1)
    filled = torch.where(columns - rows == offset, src[..., positions], matrices)
    return filled.movedim((-2, -1), (dim1, dim2))


def fill_diagonal_(input: Tensor, fill_value: Any, wrap: bool = False) -> Tensor | None:
    if wrap or input.dim() != 2:
        return None
    is_diagonal = torch.arange(input.shape[0])[:, None] == torch.arange(input.shape[1])
    return input.masked_fill_(is_diagonal, fill_value)


def kron(input: Tensor, other: Tensor) -> Tensor | None:
    if input.dim() != other.dim():
        return None
    spaced = input[(slice(None), None) * input.dim()] * other[(None, slice(None)) * other.dim()]
    return spaced.reshape([a * b for a, b in zip(input.shape, other.shape, strict=True)])


def squeeze(input: Tensor, dim: Any = None, *more: int, axis: Any = None) -> Tensor | None:
    """Squeeze as torch does, removing an axis only if its size is 1.

    The dynamo exporter would also remove a dynamic axis that torch keeps. Comparing each size with
    1 makes torch record a guard, so the export is later checked both at size 1 and at other sizes.
    """
    if torch.jit.is_tracing() or input.dim() == 0:
        return None
    dim = axis if dim is None else dim
    named = dim if isinstance(dim, tuple | list) else [dim, *more]
    axes = range(input.dim()) if dim is None else [each % input.dim() for each in named]
    for axis in sorted(axes, reverse=True):
        if input.shape[axis] == 1:
            input = input.squeeze(axis)
    return input


TRANSLATIONS = by_torch_name(roll, take_along_dim, put, diagonal_scatter, fill_diagonal_, kron) | {
    torch.fft.fftshift: partial(_shift_spectrum, 1),
    torch.fft.ifftshift: partial(_shift_spectrum, -1),
    **dict.fromkeys([torch.squeeze, Tensor.squeeze, aten.squeeze.default], squeeze),
    **dict.fromkeys([aten.squeeze.dim, aten.squeeze.dims], squeeze),
}
