"""Translates attention that has a mask."""

from __future__ import annotations

from typing import Any
from unittest import mock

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
    """Compute attention so that a fully masked query gives zeros, as it does in torch.

    The exporters give a mean of the values, or NaN.
    """
    if attn_mask is None or dropout_p or is_causal:
        return None
    if enable_gqa:
        key, value = (_for_each_head(each, query.shape[-3]) for each in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
    weights = ((query * scale) @ key.transpose(-2, -1) + bias.to(query.dtype)).softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights) @ value


def _for_each_head(grouped: Tensor, heads: int) -> Tensor:
    """Repeat grouped keys or values so that each query head has a copy."""
    *outer, groups, length, size = grouped.shape
    return (
        grouped.unsqueeze(-3).expand(*outer, groups, heads // groups, length, size).flatten(-4, -3)
    )


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Run torch's multi-head attention with `masked_attention` patched in.

    `TranslationMode` does not see the calls that one torch function makes to another.
    """
    original = F.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        result = masked_attention(*args, **kwargs)
        return original(*args, **kwargs) if result is None else result

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        return F.multi_head_attention_forward(*args, **kwargs)


TRANSLATIONS: dict[Any, Any] = {
    F.scaled_dot_product_attention: masked_attention,
    torch.ops.aten.scaled_dot_product_attention.default: masked_attention,
    F.multi_head_attention_forward: multi_head_attention,
}
