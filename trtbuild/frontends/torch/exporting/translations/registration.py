"""Helps to register a translation for every torch function and method that it replaces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_OWNERS = (torch, Tensor, torch.special, torch.nn.functional)


def by_torch_name(*translations: Callable[..., Any]) -> dict[Any, Any]:
    """Map each torch function or method to the translation that has the same name."""
    return {
        getattr(owner, each.__name__): each
        for each in translations
        for owner in _OWNERS
        if hasattr(owner, each.__name__)
    }


def in_place(translation: Callable[..., Any]) -> Callable[..., Any]:
    """Return the in-place variant of a translation, which overwrites its first input."""

    def assign(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        result = translation(input, *args, **kwargs)
        return None if result is None else input.copy_(result)

    return assign
