"""Implements an attention function for transformers that uses a KV cache of fixed size.

transformers calls it for each layer with only the new tokens, as if there were no cache. So nothing
here depends on the cache classes of transformers, or on a particular architecture.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from trtbuild.frontends.torch.private import using_attention

NAME = "trtbuild"
ENCODER_MASK = "encoder_mask"
_current: ContextVar[AttentionCall] = ContextVar("attending")


def past_names(layer: int) -> tuple[str, str]:
    return f"past_key_{layer}", f"past_value_{layer}"


def cross_names(layer: int) -> tuple[str, str]:
    return f"cross_key_{layer}", f"cross_value_{layer}"


def present_of(past: str) -> str:
    return past.replace("past", "present")


@dataclass
class AttentionCall:
    """Computes the attention of every layer with a KV cache, during one forward pass of a decoder.

    If `positions` is None, no attention is computed: each layer's keys and values are only stored
    in `results`.
    """

    cache_inputs: Mapping[str, Any] = field(default_factory=dict)
    positions: Any = None
    """The positions of the new tokens, with shape [batch, new]."""
    results: dict[str, Any] = field(default_factory=dict)
    _layers: dict[bool, int] = field(default_factory=lambda: {True: 0, False: 0})
    _bias: Any = None

    @contextmanager
    def active(self, decoder: Any) -> Iterator[None]:
        config, token = decoder.config, _current.set(self)
        with using_attention(config, NAME):
            try:
                yield
            finally:
                _current.reset(token)

    def __call__(self, module: Any, query: Any, key: Any, value: Any, **options: Any) -> Any:
        is_self_attention = getattr(module, "is_causal", True) and not getattr(
            module, "is_cross_attention", 0
        )
        layer, self._layers[is_self_attention] = (
            self._layers[is_self_attention],
            self._layers[is_self_attention] + 1,
        )
        names = past_names(layer) if is_self_attention else cross_names(layer)
        if self.positions is None:
            self.results |= zip(names, (key, value), strict=True)
            return query.new_zeros(*query.transpose(1, 2).shape[:3], value.shape[3])
        if not is_self_attention:
            mask = self.cache_inputs.get(ENCODER_MASK)
            visible = None if mask is None else mask.bool()[:, None, None, None]
            key, value = (self.cache_inputs[name] for name in names)
            return _attend(query, key, value, visible, None, options)
        for name, new in zip(names, (key, value), strict=True):
            slots = self.positions[:, None, :, None].expand_as(new)
            self.results[present_of(name)] = self.cache_inputs[name].scatter(2, slots, new)
        key, value = (self.results[present_of(name)] for name in names)
        distances = self.positions[:, :, None] - torch.arange(key.shape[2], device=key.device)
        visible = distances >= 0
        if window := _window(module, layer):
            visible = visible & (distances < window)
        # The later layers reuse this bias.
        if getattr(module, "has_relative_attention_bias", False):
            self._bias = _relative_bias(module, distances, key.shape[2])
        return _attend(query, key, value, visible[:, None, None], self._bias, options)


def _window(module: Any, layer: int) -> int | None:
    """Return the size of the layer's sliding window, or None if it attends to all tokens."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[layer] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _relative_bias(module: Any, distances: Any, capacity: int) -> Any:
    """Look up the T5-style position bias for each pair of a query and a key.

    The bias depends only on the distance between the two. So it is computed once, for every query
    position against key 0, and then indexed by `distances`.
    """
    by_distance = module.compute_bias(capacity, 1)[0, :, :, 0].T
    return by_distance[distances.clamp(min=0)].permute(0, 3, 1, 2)


def _attend(query: Any, key: Any, value: Any, visible: Any, bias: Any, options: Any) -> Any:
    """Compute grouped-query attention.

    The query heads of a group share one matmul, so that keys and values are never copied.
    """
    batch, heads, new, size = query.shape
    kv_heads = key.shape[1]
    scaled = query * (options.get("scaling") or size**-0.5)
    scores = scaled.reshape(batch, kv_heads, -1, size) @ key.transpose(2, 3)
    scores = scores.reshape(batch, kv_heads, heads // kv_heads, new, -1)
    if cap := options.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
    if bias is not None:
        scores = scores + bias.reshape(scores.shape)
    if visible is not None:
        scores = torch.where(visible, scores, torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1).reshape(batch, kv_heads, -1, key.shape[2])
    return (weights @ value).reshape(batch, heads, new, -1).transpose(1, 2)


def _attention(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
    return _current.get()(module, query, key, value, **options).contiguous(), None


transformers.AttentionInterface.register(NAME, _attention)
