"""Distances between rows, and covariances."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtbuild.frontends.torch.exporting.translations.naming import under_their_names


def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """A product needs less memory, but loses the distance of close rows, so it is no default."""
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


TRANSLATIONS = under_their_names(cdist, cov, corrcoef)
