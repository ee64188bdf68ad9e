"""Helps to build the `TRANSLATIONS` tables, which map torch functions to their replacements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_OWNERS = (torch, Tensor, torch.special, torch.nn.functional)


def by_torch_name(*translations: Callable[..., Any]) -> dict[Any, Any]:
    """Return {torch function: replacement}, pairing each replacement with its torch namesakes.

    For example, a function called `roll` replaces both `torch.roll` and `Tensor.roll`.
    """
    return {
        getattr(owner, each.__name__): each
        for each in translations
        for owner in _OWNERS
        if hasattr(owner, each.__name__)
    }


def in_place(translation: Callable[..., Any]) -> Callable[..., Any]:
    """Turn the replacement for a torch op such as `div` into one for its in-place form, `div_`."""

    def assign(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        result = translation(input, *args, **kwargs)
        return None if result is None else input.copy_(result)

    return assign
