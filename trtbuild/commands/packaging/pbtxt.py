"""Protobuf's text format, written from plain data, since Triton's schema is not at hand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.text_encoding import CEscape


class Constant(str):
    """An enum's value, which has no quotes."""


def dumps(message: Mapping[str, Any]) -> str:
    """A field that is None is left out."""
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
