"""Translates scatter reductions, embedding bags, cumulative sums and products, and diff."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.exporting.translations.registration import by_torch_name, in_place

aten = torch.ops.aten


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Scatter with any of torch's reductions.

    ONNX's op has no mean, always includes the existing value, and needs `src` to have the shape of
    `index`.
    """
    src = src[tuple(slice(size) for size in index.shape)]
    if reduce != "mean" and include_self:
        return _scattered(input, dim, index, src, reduce)
    hits = _scattered(torch.zeros_like(input), dim, index, torch.ones_like(src), "sum")
    if not include_self:
        input = torch.where(hits > 0, _neutral(reduce, src), input)
    if reduce != "mean":
        return _scattered(input, dim, index, src, reduce)
    total = _scattered(input, dim, index, src, "sum")
    count = hits + 1 if include_self else hits.clamp(min=1)
    return total / count if input.is_floating_point() else total // count


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_reduce(input, dim, index, src, "sum")


def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool
) -> Tensor:
    along_dim = [-1 if axis == dim % input.dim() else 1 for axis in range(input.dim())]
    index = index.long().reshape(along_dim).expand_as(source)
    return scatter_reduce(input, dim, index, source, reduce, **options)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return index_reduce(input, dim, index, source if alpha == 1 else source * alpha, "sum")


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    """Compute `F.embedding_bag` with a mask of each bag's indices, in place of an ONNX Loop.

    With `offsets`, the cost grows with the number of bags times the number of indices.
    """
    if max_norm is not None:  # `max_norm` modifies the weights in place.
        return None
    rows = F.embedding(input, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    is_member = input != (-1 if padding_idx is None else padding_idx % weight.shape[0])
    if offsets is not None:
        has_begun = torch.arange(input.shape[0]) >= offsets[:, None]
        has_ended = torch.cat([has_begun, torch.zeros_like(has_begun[:1])])[1:]
        is_member = (is_member & has_begun & ~has_ended)[: -1 if include_last_offset else None]
    members = is_member.to(rows.dtype)
    counts = members.sum(-1, keepdim=True)
    if mode == "max":
        peaks = torch.where(is_member[..., None], rows, -torch.inf).amax(-2)
        return torch.where(counts > 0, peaks, 0.0)
    sums = (members[..., None, :] @ rows)[..., 0, :]
    return sums / counts.clamp(min=1) if mode == "mean" else sums


def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """Compute a cumulative product.

    A static length uses an exact parallel scan. A dynamic length of floats uses a cumulative sum of
    logarithms.
    """
    is_mask = input.dtype == torch.bool
    input = input.to(dtype or (input.dtype if input.is_floating_point() else torch.int64))
    length = input.shape[dim]
    if isinstance(length, int):
        for stride in (1 << n for n in range(max(length - 1, 0).bit_length())):
            done, rest = input.split([stride, length - stride], dim)
            input = torch.cat([done, rest * input.narrow(dim, 0, length - stride)], dim)
        return input
    if is_mask:
        return ((input == 0).long().cumsum(dim) == 0).to(input.dtype)
    if not input.is_floating_point():
        last = input.ndim - 1
        return _integer_cumprod(input.transpose(dim, last)).transpose(dim, last)
    zeros, negatives = (mask.to(input.dtype).cumsum(dim) for mask in (input == 0, input < 0))
    size = torch.where(input == 0, torch.ones_like(input), input.abs()).log().cumsum(dim).exp()
    sign = 1 - 2 * (negatives - 2 * (negatives / 2).floor())
    return torch.where(zeros > 0, torch.zeros_like(size), sign * size)


def _integer_cumprod(input: Tensor) -> Tensor:
    """Compute an exact cumulative product along the last axis, with one product per position."""
    positions = torch.arange(input.shape[-1])
    return torch.where(positions <= positions[:, None], input.unsqueeze(-2), 1).prod(input.ndim)


def cumsum(input: Tensor, *args: Any, **options: Any) -> Tensor | None:
    """Cast a bool mask to integers before summing.

    The TorchScript exporter omits the cast, and ONNX cannot sum bools.
    """
    return input.long().cumsum(*args, **options) if input.dtype == torch.bool else None


def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """Compute differences by slicing, for the TorchScript exporter, which lacks `diff`."""
    if not torch.jit.is_tracing() or n == 0:
        return None
    values = torch.cat([each for each in (prepend, input, append) if each is not None], dim)
    leading = [slice(None)] * (dim % input.dim())
    for _ in range(n):
        later, earlier = (values[(*leading, each)] for each in (slice(1, None), slice(-1)))
        values = later != earlier if values.dtype == torch.bool else later - earlier
    return values


def _scattered(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str) -> Tensor:
    if reduce == "sum":
        return input.scatter_add(dim, index, src)
    return input.scatter_reduce(dim, index, src, reduce)


def _neutral(reduce: str, src: Tensor) -> Tensor:
    """Return the identity element of the reduction `reduce`, such as 0 for sum and 1 for prod.

    For min and max it is the largest or smallest value of `src`, to avoid infinities.
    """
    if reduce in ("amax", "amin"):
        return src.min() if reduce == "amax" else src.max()
    return src.new_full((), int(reduce == "prod"))


TRANSLATIONS = by_torch_name(cumsum, diff) | {F.embedding_bag: embedding_bag}
TRANSLATIONS[private.is_all_true] = torch.all  # torch's internal value checks call this.
for _function in (scatter_reduce, scatter_add, index_reduce, index_add, cumprod):
    _name, _overload = _function.__name__, "two" if _function is scatter_reduce else "default"
    for _suffix, _translation in (("", _function), ("_", in_place(_function))):
        TRANSLATIONS[getattr(Tensor, _name + _suffix)] = _translation
        TRANSLATIONS[getattr(getattr(aten, _name + _suffix), _overload)] = _translation
    TRANSLATIONS[getattr(torch, _name)] = _function
