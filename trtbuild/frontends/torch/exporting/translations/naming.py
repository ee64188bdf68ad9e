"""The names under which torch offers one function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_OWNERS = (torch, torch.Tensor, torch.special, torch.nn.functional)


def under_their_names(*translations: Callable[..., Any]) -> dict[Any, Any]:
    """Each for the function and the method of its own name."""
    return {
        getattr(owner, each.__name__): each
        for each in translations
        for owner in _OWNERS
        if hasattr(owner, each.__name__)
    }
