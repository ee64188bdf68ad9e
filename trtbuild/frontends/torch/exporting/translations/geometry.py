"""Small matrix inverses, affine grids, and squeeze."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
LARGEST_INVERSE = 16  # each row adds some twenty nodes


def inverse(A: Tensor) -> Tensor | None:
    """Gauss-Jordan elimination with partial pivoting, unrolled."""
    size = int(A.shape[-1])
    if size > LARGEST_INVERSE or A.is_complex():
        return None
    row = torch.arange(size)[:, None]
    rows = torch.cat([A, (row == row.T).to(A.dtype).expand_as(A)], -1)
    for k in range(size):
        is_pivot = row == k + rows[..., k:, k : k + 1].abs().argmax(-2, keepdim=True)
        pivot = (rows * is_pivot.to(A.dtype)).sum(-2, keepdim=True)
        pivot = pivot / pivot[..., k : k + 1]
        rows = torch.where(is_pivot, rows[..., k : k + 1, :], rows)
        rows = torch.where(row == k, pivot, rows - rows[..., k : k + 1] * pivot)
    return rows[..., size:]


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor | None:
    if (inverted := inverse(A)) is None:
        return None
    if B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1]):  # vectors
        return (inverted @ B[..., None])[..., 0]
    return inverted @ B if left else B @ inverted


def matrix_power(input: Tensor, n: int) -> Tensor | None:
    if (factor := inverse(input) if n < 0 else input) is None:
        return None
    identity = torch.eye(input.shape[-1], dtype=input.dtype).expand_as(input)
    return reduce(torch.matmul, [factor] * abs(n)) if n else identity


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor | None:
    skipped = int(unitriangular)
    triangle = A.triu(skipped) if upper else A.tril(-skipped)
    inverted = inverse(triangle + torch.eye(A.shape[-1]) * skipped)
    return None if inverted is None else inverted @ B if left else B @ inverted


def affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Tensor:
    """Sums, not a product, since TF32 would move the sampling points."""
    rank = len(size) - 2
    columns = [theta[(slice(None), *[None] * rank, ..., k)] for k in range(rank + 1)]
    grid = columns[rank]
    for axis in range(rank):  # x, the last axis, has the first column
        steps = torch.arange(size[-1 - axis]).to(theta.dtype)
        last = steps[-1:]
        centred = (2 * steps - last) / (last.clamp(min=1) if align_corners else last + 1)
        grid = grid + centred.reshape(-1, *[1] * (axis + 1)) * columns[axis]
    return grid


def squeeze(input: Tensor, dim: Any = None, *more: int, axis: Any = None) -> Tensor | None:
    """The dynamo exporter removes a dynamic axis that torch keeps. Comparing leaves a guard."""
    if torch.jit.is_tracing() or input.dim() == 0:
        return None
    dim = axis if dim is None else dim
    named = dim if isinstance(dim, tuple | list) else [dim, *more]
    axes = range(input.dim()) if dim is None else [each % input.dim() for each in named]
    for axis in sorted(axes, reverse=True):
        if input.shape[axis] == 1:
            input = input.squeeze(axis)
    return input


TRANSLATIONS: dict[Any, Any] = {
    **dict.fromkeys([torch.squeeze, Tensor.squeeze, aten.squeeze.default], squeeze),
    **dict.fromkeys([aten.squeeze.dim, aten.squeeze.dims], squeeze),
    **dict.fromkeys([torch.linalg.inv, aten.linalg_inv.default], inverse),
    **dict.fromkeys(
        [torch.inverse, Tensor.inverse, aten.inverse.default], lambda input: inverse(input)
    ),
    **dict.fromkeys([torch.linalg.solve, aten.linalg_solve.default], solve),
    **dict.fromkeys([F.affine_grid, torch.affine_grid_generator], affine_grid),
    **dict.fromkeys([torch.linalg.matrix_power, torch.matrix_power], matrix_power),
    torch.linalg.solve_triangular: solve_triangular,
    aten.affine_grid_generator.default: affine_grid,
}
