"""Finds the real value of a traced tensor that depends only on the model's weights.

A test such as `if self.is_initialized:` on a buffer has one answer, so it needs no branch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.control_flow.tracing import values

_NOT_REPEATABLE = ("bernoulli", "dropout", "empty", "multinomial", "normal", "rand", "symbolic")


class Constants:
    """Tracks the traced tensors that no input affects, and recomputes their values on demand."""

    def __init__(self, weights: Iterable[tuple[Any, Any]]) -> None:
        """`weights` pairs each traced parameter or buffer with the real one."""
        self._sources: dict[int, tuple[Any, Callable[[], Any]]] = {
            id(traced): (traced, partial(torch.as_tensor, real)) for traced, real in weights
        }
        self._changed: set[int] = set()

    def follow(self, function: Any, arguments: Any, result: Any) -> None:
        """Note how a call computed `result`, if all of its operands are constant."""
        operands = values.leaves(saved := values.snapshot(arguments))
        is_random = any(word in getattr(function, "__name__", "") for word in _NOT_REPEATABLE)
        if not torch.is_tensor(result) or id(result) in self._sources or is_random:
            return
        if not any(isinstance(each, values.SYMBOLIC) for each in operands):
            sources = {id(each): self._source(each) for each in operands if torch.is_tensor(each)}
            if all(sources.values()):
                self._sources[id(result)] = result, partial(_called, function, saved, sources)

    def forget(self, storage: Any) -> None:
        """Note that an in-place op has changed a tensor, and so all the views of it."""
        self._changed.add(id(storage))

    def number(self, tensor: Any) -> Any:
        """Return the Python number in a tensor, or None if it has several or is not constant."""
        if (source := self._source(tensor)) is None:
            return None
        with private.no_function_modes(), private.no_dispatch_modes():
            real = source()
            return real.item() if real.numel() == 1 else None

    def _source(self, tensor: Any) -> Callable[[], Any] | None:
        if id(values.storage_of(tensor)) in self._changed:
            return None
        if not isinstance(tensor, private.FakeTensor):
            return partial(torch.as_tensor, tensor)
        return self._sources[id(tensor)][1] if id(tensor) in self._sources else None


def _called(function: Any, arguments: Any, sources: dict[int, Any]) -> Any:
    real = values.map_leaves(lambda v: sources[id(v)]() if id(v) in sources else v, arguments)
    args, kwargs = values.restore(values.as_copy(real))
    return function(*args, **kwargs)
