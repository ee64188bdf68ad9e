"""Reads and changes a recipe's JSON by key."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trtbuild.errors import Key


def strings_in(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings_in(item, (*key, part))
    elif isinstance(value, str):
        yield key, value


def value_at(holder: Any, key: Key) -> Any:
    """Return the value at a key, or None if there is none."""
    try:
        for part in key:
            holder = holder[part]
    except (LookupError, TypeError):
        return None
    return holder


def with_value_at(holder: Any, key: Key, value: Any) -> Any:
    """Return a copy with another value at a key that exists."""
    if not key:
        return value
    changed = holder.copy()
    changed[key[0]] = with_value_at(holder[key[0]], key[1:], value)
    return changed
