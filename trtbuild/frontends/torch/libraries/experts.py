"""Rewrites the mixture-of-experts layers of transformers so that no shape depends on routing."""

from __future__ import annotations

from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.utils import is_tracing

from trtbuild.frontends.torch import private

_NAME = "trtbuild_dense"


def make_traceable(model: Any) -> list[str]:
    """Make each mixture-of-experts layer run all of its experts on every token when it is traced.

    Returns a warning about the extra cost, or [] if the model has no such layer.
    """
    found = [part for part in model.modules() if hasattr(part, private.GATE)]
    ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)
    for experts in found:
        setattr(experts.config, private.EXPERTS_FUNCTION, _NAME)
    if not found:
        return []
    return [
        f"the plan runs all {found[0].down_proj.shape[0]} experts on every token, and weights the "
        "chosen ones, so it is as slow as a dense model of that size"
    ]


def _forward(experts: Any, tokens: Any, chosen: Any, weights: Any) -> Any:
    """Compute a mixture-of-experts layer densely: run every expert, and weight the chosen ones.

    This happens only while tracing. Otherwise transformers' own implementation runs, so that the
    export is checked against the original.
    """
    if not is_tracing(tokens):
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, tokens, chosen, weights)
    if experts.has_gate:
        hidden = getattr(experts, private.GATE)(_project(experts, "gate_up_proj", tokens))
    else:
        hidden = experts.act_fn(_project(experts, "up_proj", tokens))
    results = _project(experts, "down_proj", hidden)
    numbers = torch.arange(results.shape[0])
    if getattr(experts, "has_post_expert_norm", False):
        rows = numbers[:, None].expand(results.shape[:2]).flatten()
        results = getattr(experts, private.EXPERT_NORM)(results.flatten(0, 1), rows).view_as(
            results
        )
    routing_weights = torch.where(chosen == numbers[:, None, None], weights, 0).sum(
        -1, keepdim=True
    )
    return (results * routing_weights).sum(0).to(tokens.dtype)


def _project(experts: Any, name: str, rows: Any) -> Any:
    """Apply one linear layer of every expert. The result has shape [experts, tokens, width]."""
    weight = getattr(experts, name)
    projected = rows @ (weight if experts.is_transposed else weight.transpose(1, 2))
    return projected + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else projected
