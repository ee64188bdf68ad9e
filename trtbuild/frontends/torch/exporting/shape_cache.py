"""Speeds up torch.export by caching the output shape of each distinct op call.

torch.export runs a model on fake tensors, which have symbolic sizes and no data. Half of its time
goes into sympy, to find the same sizes and strides again in every layer. torch has its own cache,
but that misses when two different symbols are known to be equal, and redoes much of the arithmetic
on a hit. Skipping a repeated call is safe, since it would add no new guard.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.exporting.signatures import signature

_UNCACHED_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class _Layout:
    """Holds what is needed to recreate a fake tensor: its dtype, device, sizes and strides."""

    dtype: torch.dtype
    device: torch.device
    geometry: tuple[Any, Any, Any]
    """The sizes, the strides and the storage offset."""
    capacity: Any
    """The number of elements in the storage."""

    @classmethod
    def of(cls, tensor: Any) -> _Layout:
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        capacity = tensor.untyped_storage().nbytes() // tensor.itemsize
        return cls(tensor.dtype, tensor.device, geometry, capacity)

    def new_tensor(self, mode: Any, base: Any) -> Any:
        """Return a fake tensor that is a view of `base`, or has new storage if that is None."""
        with private.on_meta_device(mode), private.no_python_dispatcher():
            if base is None:
                base = torch.empty(self.capacity, dtype=self.dtype, device="meta")
            tensor = base.as_strided(*self.geometry)
        return private.FakeTensor(mode, tensor, self.device)


@contextmanager
def caching_shapes() -> Iterator[None]:
    """Cache the output shapes of ops on fake tensors inside the block, to speed up tracing."""
    layouts: dict[Hashable, _Layout | None] = {}
    compute: Callable[..., Any] = private.fake_dispatch

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _depends_only_on_layouts(op) or not _are_plain([*args, *(kwargs or {}).values()]):
            return compute(mode, op, types, args, kwargs)
        # A symbolic size belongs to the tracer that made it, and each subgraph has its own tracer.
        context = mode, get_proxy_mode(), torch.get_default_dtype()
        key = context, op, signature(args), signature(kwargs)
        if layout := layouts.get(key):
            return layout.new_tensor(mode, args[0] if op.is_view else None)
        result = compute(mode, op, types, args, kwargs)
        if key not in layouts:
            layouts[key] = _Layout.of(result) if _can_remake(result, op, args) else None
        return result

    with mock.patch(private.FAKE_DISPATCH, dispatch):
        yield


@cache
def _depends_only_on_layouts(op: Any) -> bool:
    if not isinstance(op, private.OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    schema = getattr(op, private.SCHEMA)
    returns_a_tensor = [str(each.type) for each in schema.returns] == ["Tensor"]
    return returns_a_tensor and not schema.is_mutable and _UNCACHED_TAGS.isdisjoint(op.tags)


def _are_plain(values: Sequence[Any]) -> bool:
    """Return whether every tensor in `values` is a dense fake tensor with no known value."""
    return all(
        _are_plain(each)
        if isinstance(each, list | tuple)
        else not isinstance(each, torch.Tensor)
        or (hasattr(each, "fake_mode") and each.constant is None and each.layout == torch.strided)
        for each in values
    )


def _can_remake(result: Any, op: Any, args: Sequence[Any]) -> bool:
    """Return whether the fake tensor `result` can be recreated exactly from its `_Layout`.

    It must either have its own storage, or be a view of the op's first argument.
    """
    if not torch.is_tensor(result) or not _are_plain([result]) or free_unbacked_symbols(result):
        return False
    if result.is_conj() or result.is_neg() or result.is_quantized or result.requires_grad:
        return False
    tensors = filter(torch.is_tensor, private.tree_leaves(args))
    bases = [each for each in tensors if private.is_alias_of(result, each)]
    if not op.is_view:
        return not bases
    return len(bases) == 1 and result is not bases[0] is args[0] and result.dtype == args[0].dtype
