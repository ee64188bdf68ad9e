"""Rewrites a float that a model computes from its sizes as a ratio of two integer sizes.

A graph computes floats in float32, where Python uses float64, so the two may round down to
different sizes. TensorRT-RTX also fails to build some shapes that are computed with floats.
"""

from __future__ import annotations

import math
import operator
from fractions import Fraction
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

Ratio = tuple[Any, Any]
_LARGEST_DENOMINATOR = 10_000
_RULES: dict[Any, Any] = {
    torch.sym_float: lambda a, b: (a, b),
    operator.neg: lambda a, b: (-a, b),
    operator.add: lambda a, b, c, d: (a * d + c * b, b * d),
    operator.sub: lambda a, b, c, d: (a * d - c * b, b * d),
    operator.mul: lambda a, b, c, d: (a * c, b * d),
    operator.truediv: lambda a, b, c, d: (a * d, b * c),
    # A denominator is a size, so it is positive.
    torch.sym_min: lambda a, b, c, d: (torch.sym_min(a * d, c * b), b * d),
    torch.sym_max: lambda a, b, c, d: (torch.sym_max(a * d, c * b), b * d),
}


def ratio_of(number: Any) -> Ratio | None:
    """Return a traced number's numerator and denominator, or None if it is, say, a square root."""
    if isinstance(number, torch.SymFloat):
        mode = get_proxy_mode()
        return ratio_of(get_proxy_slot(number, mode.tracer).force().node) if mode else None
    if isinstance(number, int | torch.SymInt):
        return number, 1
    if isinstance(number, float):
        near = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
        return near.as_integer_ratio() if math.isclose(near, number, rel_tol=1e-12) else None
    if not isinstance(number, torch.fx.Node):
        return None
    if isinstance(number.meta.get("val"), torch.SymInt):
        return number.meta["val"], 1
    if number.target not in _RULES:
        return None
    parts = [part for each in number.args for part in ratio_of(each) or (None,)]
    return None if any(part is None for part in parts) else _RULES[number.target](*parts)
