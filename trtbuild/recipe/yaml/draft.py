"""Writes a new recipe as YAML text with comments, for `trtbuild init` and `trtbuild record`."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

import yaml

from trtbuild.recipe.schema.root import Recipe

_YAML_KEYWORDS = "true false yes no on off null".split()


@dataclass
class Draft:
    """A recipe that is being put together, with the comments and warnings to write into it."""

    values: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    """The comment to write above each top-level key."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """The options that no recipe key can express, grouped by the reason."""
    warnings: list[str] = field(default_factory=list)

    def section(self, key: str) -> dict[str, Any]:
        return self.values.setdefault(key, {})

    def drop(self, what: str, reason: str) -> None:
        """Record that an option, such as a trtexec flag, is left out of the recipe, and why."""
        self.left_out.setdefault(reason, []).append(what)

    def text(self) -> str:
        blocks = [
            [*_comments(self.comments.get(key, "")), *_entry(key, self.values[key])]
            for key in Recipe.model_fields
            if self.values.get(key)
        ]
        notes = [f"Warning: {warning}." for warning in self.warnings]
        notes += [f"Left out {', '.join(what)}: {why}." for why, what in self.left_out.items()]
        blocks.append([line for note in notes for line in _comment(note, hanging="  ")])
        return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _comments(text: str) -> list[str]:
    return [line for paragraph in text.split("\n") for line in _comment(paragraph)]


def _comment(text: str, hanging: str = "") -> list[str]:
    text = "".join(char if char.isprintable() else " " for char in text)
    lines = textwrap.wrap(
        text, 98, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
    )
    return [f"# {line}" for line in lines]


def _entry(key: str, value: Any) -> list[str]:
    """Return the YAML lines of one top-level key."""
    if isinstance(value, dict):
        return [f"{key}:", *(f"  {pair}" for pair in _pairs(value))]
    if key == "profiles":
        pairs = (pair for profile in value for pair in enumerate(_pairs(profile)))
        return [f"{key}:", *(f"  {' ' if index else '-'} {pair}" for index, pair in pairs)]
    return _pairs({key: value})


def _pairs(mapping: dict[str, Any]) -> list[str]:
    return [f"{inline(key)}: {inline(value)}" for key, value in mapping.items()]


def inline(value: Any) -> str:
    """Format a value as YAML on one line, with quotes only where they are needed."""
    if isinstance(value, dict):
        return f"{{{', '.join(_pairs(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_plain = re.fullmatch(r"([a-zA-Z_/]|\.\.?/)[\w./+-]*|\d+[MG]iB", value, re.ASCII)
    if is_plain and value.lower() not in _YAML_KEYWORDS:
        return value
    quoted = yaml.safe_dump(value, default_style='"', allow_unicode=value.isprintable(), width=9999)
    return quoted.strip()
