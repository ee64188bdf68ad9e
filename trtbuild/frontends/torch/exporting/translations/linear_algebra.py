"""Translates small matrix inverses, affine grids, pairwise distances and covariances."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtbuild.frontends.torch.exporting.translations.registration import by_torch_name

aten = torch.ops.aten
LARGEST_INVERSE = 16  # Each row adds about twenty nodes to the graph.


def inverse(A: Tensor) -> Tensor | None:
    """Invert a small matrix by unrolled Gauss-Jordan elimination with partial pivoting."""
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
    if B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1]):  # B holds vectors.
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
    """Compute the sampling grid without a matmul, whose TF32 rounding would shift the points."""
    rank = len(size) - 2
    columns = [theta[(slice(None), *[None] * rank, ..., k)] for k in range(rank + 1)]
    grid = columns[rank]
    for axis in range(rank):  # The first column belongs to x, which is the last axis.
        steps = torch.arange(size[-1 - axis]).to(theta.dtype)
        last = steps[-1:]
        centred = (2 * steps - last) / (last.clamp(min=1) if align_corners else last + 1)
        grid = grid + centred.reshape(-1, *[1] * (axis + 1)) * columns[axis]
    return grid


def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """Compute pairwise distances from differences, unless the caller asks for a matmul.

    A matmul needs less memory, but is inaccurate for rows that are close together.
    """
    if p == 2 and compute_mode == "use_mm_for_euclid_dist":
        squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :]
        return (squares - 2 * x1 @ x2.transpose(-1, -2)).relu().sqrt()
    return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)


def cov(input: Tensor, *, correction: int = 1, **weights: Any) -> Tensor | None:
    if input.dim() > 2 or any(each is not None for each in weights.values()):
        return None
    if input.dim() < 2 or input.shape[0] == 1:
        return input.var(correction=correction)
    centred = input - input.mean(1, keepdim=True)
    return centred @ centred.T / (input.shape[1] - correction)


def corrcoef(input: Tensor) -> Tensor | None:
    if (products := cov(input)) is None or not products.dim():
        return None if products is None else products / products
    spread = input.std(1)
    return (products / spread / spread[:, None]).clamp(-1, 1)


TRANSLATIONS = by_torch_name(cdist, cov, corrcoef) | {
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
