"""Describes the arguments of a traced call without their data, to recognize repeated calls."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def signature(value: Any) -> Hashable:
    """Return a cache key for an op's argument. Tensors count by dtype and layout, not by data."""
    if isinstance(value, torch.Tensor):
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.device, value.is_conj(), value.is_neg(), *map(_size, sizes)
    if isinstance(value, _SYMBOLIC):
        return type(value).__name__, value.node.expr
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    if isinstance(value, dict):
        return tuple((name, signature(each)) for name, each in value.items())
    return repr(value)  # Python takes 1, 1.0 and True to be equal, and 0.0 and -0.0 too.


def _size(size: Any) -> Hashable:
    return size if type(size) is int else size.node.expr
