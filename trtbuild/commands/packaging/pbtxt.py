"""Writes protobuf text format from dicts and lists, so that Triton's schema is not needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.text_encoding import CEscape


class Constant(str):
    """An enum value, which is written without quotes."""


def dumps(message: Mapping[str, Any]) -> str:
    """Return a message in protobuf text format, leaving out fields that are None."""
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    for name, value in message.items():
        items = value if isinstance(value, list) else [value]
        if items and isinstance(items[0], dict):
            for inner in (list(_lines(each)) for each in items):
                body = (f"  {line}" for line in inner)
                yield from [f"{name} {{", *body, "}"] if inner else [f"{name} {{}}"]
        elif isinstance(value, list):
            yield f"{name}: [{', '.join(map(_scalar, value))}]"
        elif value is not None:
            yield f"{name}: {_scalar(value)}"


def _scalar(value: object) -> str:
    if isinstance(value, Constant):
        return value
    return f'"{CEscape(value, as_utf8=True)}"' if isinstance(value, str) else str(value).lower()
