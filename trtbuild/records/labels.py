"""Reads class names from a model's metadata."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress

NAMES = "names"


def class_names(metadata: Mapping[str, str]) -> list[str]:
    """Return the class names, which Ultralytics stores as a dict and other tools as a list."""
    with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        names = ast.literal_eval(metadata[NAMES])
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        if isinstance(names, list):
            return list(map(str, names))
    return []
