"""Takes apart and rebuilds the containers that models take and return, keeping their types.

These are lists, tuples, mappings and dataclasses, such as `BatchEncoding` and `ModelOutput`.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any


def children(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items by key, field name or index, or None if it is no container."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return value._asdict()
    return dict(enumerate(value)) if isinstance(value, tuple | list) else None


def with_children(prototype: Any, items: Mapping[Any, Any]) -> Any:
    """Return a container of the same type as `prototype`, with `items` in place of its own."""
    if hasattr(prototype, "_asdict"):
        return type(prototype)(**items)
    if isinstance(prototype, tuple | list):
        return type(prototype)(list(items.values()))
    if isinstance(prototype, Mapping) and not isinstance(prototype, MutableMapping):
        return type(prototype)(items)  # type: ignore[call-arg]
    # A copy keeps any other attributes, and a dataclass's __post_init__ is not applied twice.
    made = copy.copy(prototype)
    for key, item in items.items():
        if isinstance(made, MutableMapping):
            made[key] = item
        else:
            object.__setattr__(made, key, item)
    return made


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and value of each item inside nested containers."""
    if (items := children(value)) is None:
        yield path, value
        return
    for name, item in items.items():
        yield from leaves(item, f"{path}.{name}" if path else str(name))


def mapped(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """Return nested containers with `change(path, item)` in place of each item.

    Containers in which something changes are copied, and the others are reused.
    """
    if (items := children(value)) is None:
        return change(path, value)
    prefix = f"{path}." if path else ""
    changed = {key: mapped(item, change, f"{prefix}{key}") for key, item in items.items()}
    is_unchanged = all(changed[key] is item for key, item in items.items())
    return value if is_unchanged else with_children(value, changed)
