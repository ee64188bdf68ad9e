"""Notices, in microseconds, that a program has changed a module's weights, attributes or hooks."""

from __future__ import annotations

import functools
import operator
from itertools import chain
from typing import Any

import torch

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.weights_checksum import weights_of

_TABLES = (private.PARAMETERS, private.BUFFERS, private.MODULES, *private.FORWARD_HOOKS)
_WATCHED = "_trtbuild_watched"
_version = operator.attrgetter(private.VERSION)


class ChangeWatch:
    """Remembers which objects a module holds, and how often each weight was changed in place."""

    def __init__(self, module: Any) -> None:
        _count_changes_through_data()
        self._module = module
        attributes = [vars(each) for each in module.modules()]
        inner = (each.get(table) for each in attributes for table in _TABLES)
        self._tables = [*attributes[1:], *(each for each in inner if isinstance(each, dict))]
        self._values = self._current_values()
        self._weights = weights_of(module)
        self._counted = [each for each in self._weights if not each.is_inference()]
        self._versions = list(map(_version, self._counted))
        for each in module.parameters():
            setattr(each, _WATCHED, True)

    def has_changed(self) -> bool:
        values = self._current_values()
        if len(values) != len(self._values) or self._has_new_versions():
            return True
        if all(map(operator.is_, values, self._values)):
            return False
        return not all(map(_is_equal, values, self._values))

    def has_other_weights(self) -> bool:
        """Return whether the weights may have changed. Only their checksum can tell for certain."""
        now = weights_of(self._module)
        return self._has_new_versions() or list(map(id, now)) != list(map(id, self._weights))

    def _current_values(self) -> list[Any]:
        own = vars(self._module).copy()
        own.pop("forward", None)  # A call on another thread may have put its stand-in there.
        return list(chain(own.values(), chain.from_iterable(map(dict.values, self._tables))))

    def _has_new_versions(self) -> bool:
        return list(map(_version, self._counted)) != self._versions


def _is_equal(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) in (int, float, str) and one == other)


@functools.cache
def _count_changes_through_data() -> None:
    """Make writes to `.data` of a watched parameter advance its version, as other writes do.

    torch hides them from the version counter, and EMA and LoRA code changes weights in that way.
    """
    plain = torch.Tensor.data

    def read(parameter: Any) -> Any:
        # Unlike `.data`, the result of detach() shares the parameter's counter.
        return parameter.detach() if _WATCHED in vars(parameter) else plain.__get__(parameter)

    def write(parameter: Any, tensor: Any) -> None:
        if _WATCHED in vars(parameter) and tensor is not parameter:
            torch.autograd.graph.increment_version(parameter)
        plain.__set__(parameter, tensor)

    torch.nn.Parameter.data = property(read, write)
