"""Attention under a boolean mask."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """A query that may see no key gives zeros. The dynamo exporter gives the mean of the values."""
    if attn_mask is None or attn_mask.dtype != torch.bool or dropout_p or is_causal:
        return None
    if enable_gqa:
        key, value = (_for_each_head(each, query.shape[-3]) for each in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    bias = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    weights = ((query * scale) @ key.transpose(-2, -1) + bias).softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights) @ value


def _for_each_head(grouped: Tensor, heads: int) -> Tensor:
    *outer, groups, length, size = grouped.shape
    return (
        grouped.unsqueeze(-3).expand(*outer, groups, heads // groups, length, size).flatten(-4, -3)
    )


TRANSLATIONS: dict[Any, Any] = dict.fromkeys(
    [F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default],
    masked_attention,
)
