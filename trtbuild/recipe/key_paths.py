"""Reads and changes nested JSON by key path, such as `("profiles", 0, "batch")`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

from trtbuild.errors import Key


def strings_in(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """Yield every string in nested dicts and lists, with its key path."""
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings_in(item, (*key, part))
    elif isinstance(value, str):
        yield key, value


def is_argument(key: Key) -> bool:
    """Return whether a recipe key holds text for the user's code: in `args`, or after a script."""
    return "args" in key or (key[:2] == ("model", "program") and key[2:] not in ((), (0,)))


def value_at(holder: Any, key: Key, default: Any = None) -> Any:
    """Return the value at a key path, or `default` if there is none."""
    try:
        return functools.reduce(operator.getitem, key, holder)
    except (LookupError, TypeError):
        return default


def has_key(holder: Any, key: Key) -> bool:
    missing = object()
    return value_at(holder, key, missing) is not missing


def with_value_at(holder: Any, key: Key, value: Any) -> Any:
    """Return a copy of the nested JSON `holder` with the existing value at `key` replaced."""
    if not key:
        return value
    changed = holder.copy()
    changed[key[0]] = with_value_at(holder[key[0]], key[1:], value)
    return changed
