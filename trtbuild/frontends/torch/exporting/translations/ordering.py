"""Rewrites ops such as cummax, searchsorted and median as comparisons and sorts, for export."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, return_types

from trtbuild.frontends.torch.exporting.translations.registration import by_torch_name


def cummax(input: Tensor, dim: int) -> Any:
    values = _running(input, dim, torch.maximum, torch.amax)
    return return_types.cummax((values, _latest(input == values, dim)))


def cummin(input: Tensor, dim: int) -> Any:
    values = -_running(-input, dim, torch.maximum, torch.amax)
    return return_types.cummin((values, _latest(input == values, dim)))


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """Compute logcumsumexp stably.

    The exporter subtracts the global maximum, which makes the early sums underflow.
    """
    return _running(input, dim, _log_of_sum, torch.logsumexp)


def _log_of_sum(one: Tensor, other: Tensor) -> Tensor:
    return torch.stack([one, other]).logsumexp(0)


def _latest(is_new: Tensor, dim: int) -> Tensor:
    """Return, for each position, the index of the last True at or before it."""
    positions = torch.ones_like(is_new, dtype=torch.float32).cumsum(dim) - 1
    return _running(positions * is_new, dim, torch.maximum, torch.amax).long()


def _running(input: Tensor, dim: int, pair: Callable[..., Any], many: Callable[..., Any]) -> Tensor:
    """Compute a cumulative reduction along `dim`, such as a running maximum.

    A static length uses a parallel scan with the binary op `pair`, such as `torch.maximum`. A
    dynamic length applies the reduction `many`, such as `torch.amax`, to a masked square matrix.
    """
    x, length = input.movedim(dim, -1), input.shape[dim]
    if isinstance(length, int):
        for stride in (1 << n for n in range(max(length - 1, 0).bit_length())):
            x = torch.cat([x[..., :stride], pair(x[..., stride:], x[..., :-stride])], -1)
    else:
        positions = torch.arange(length)
        lowest = -torch.inf if x.is_floating_point() else x.min()
        x = many(torch.where(positions <= positions[:, None], x[..., None, :], lowest), -1)
    return x.movedim(-1, dim)


def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Compute searchsorted by counting the entries below each value. `sorter` is not needed."""
    entries = sorted_sequence if sorted_sequence.dim() == 1 else sorted_sequence[..., None, :]
    wanted = input[..., None] if torch.is_tensor(input) else input
    is_before = entries <= wanted if right or side == "right" else entries < wanted
    return is_before.sum(-1).to(torch.int32 if out_int32 else torch.int64)


def bucketize(input: Any, boundaries: Tensor, **options: Any) -> Tensor:
    """Bucketize by counting the smaller boundaries.

    torch would export a binary search, which TensorRT-RTX fails to build at fixed sizes.
    """
    return searchsorted(boundaries, input, **options)


def isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Any:
    if not (torch.is_tensor(elements) and torch.is_tensor(test_elements)):
        return None
    is_found = (elements[..., None] == test_elements.flatten()).any(-1)
    return ~is_found if invert else is_found


def kthvalue(input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    positions = input.argsort(dim).index_select(dim, torch.arange(k - 1, k))
    return return_types.kthvalue(_picked(input, dim, positions, keepdim))


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the median. For an even count it is the lower middle value, as in torch."""
    if dim is None:
        return median(input.flatten(), 0).values
    return return_types.median(kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim))


def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return nanmedian(input.flatten(), 0).values
    middle = ((~input.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    positions = torch.where(input.isnan(), torch.inf, input).argsort(dim).gather(dim, middle)
    return return_types.nanmedian(_picked(input, dim, positions, keepdim))


def _picked(input: Tensor, dim: int, positions: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = input.gather(dim, positions)
    return (values, positions) if keepdim else (values.select(dim, 0), positions.select(dim, 0))


TRANSLATIONS = by_torch_name(
    cummax, cummin, logcumsumexp, searchsorted, bucketize, isin, kthvalue, median, nanmedian
)
