"""Translates `linspace` with a dynamic length or bounds, which the dynamo exporter would freeze."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **options: Any) -> Any:
    """Compute `torch.linspace` from both ends toward the middle, so that each end is exact."""
    is_dynamic = any(isinstance(n, torch.SymInt | torch.SymFloat) for n in (start, end, steps))
    dtype = dtype or torch.get_default_dtype()
    if not is_dynamic or not dtype.is_floating_point:
        return None
    first, last, count = map(_scalar, (start, end, steps))
    index = torch.arange(steps, device=options.get("device")).float()
    step = (last - first) / (count - 1).clamp(min=1)
    from_last = last - step * (count - 1 - index)
    return torch.where(2 * index <= count - 1, first + step * index, from_last).to(dtype)


def _scalar(number: Any) -> Tensor:
    return (number if torch.is_tensor(number) else torch.full((), number)).float()


TRANSLATIONS = {torch.linspace: linspace}
