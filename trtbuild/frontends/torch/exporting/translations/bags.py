"""Embedding bags, which the exporters write as a loop over the bags."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    """With `offsets`, every bag looks at every index, so the cost is their product."""
    if max_norm is not None:  # which writes to the weights
        return None
    rows = F.embedding(input, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    is_member = input != (-1 if padding_idx is None else padding_idx % weight.shape[0])
    if offsets is not None:
        has_begun = torch.arange(input.shape[0]) >= offsets[:, None]
        has_ended = torch.cat([has_begun, torch.zeros_like(has_begun[:1])])[1:]
        is_member = (is_member & has_begun & ~has_ended)[: -1 if include_last_offset else None]
    members = is_member.to(rows.dtype)
    counts = members.sum(-1, keepdim=True)
    if mode == "max":
        peaks = torch.where(is_member[..., None], rows, -torch.inf).amax(-2)
        return torch.where(counts > 0, peaks, 0.0)
    sums = (members[..., None, :] @ rows)[..., 0, :]
    return sums / counts.clamp(min=1) if mode == "mean" else sums


TRANSLATIONS: dict[Any, Any] = {F.embedding_bag: embedding_bag}
