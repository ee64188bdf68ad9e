"""Saves and loads a list of {name: array} dicts in one .npz file, with any names and dtypes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.data import Array, Arrays


def save(path: Path, groups: Sequence[Arrays], about: Any = None) -> None:
    """Write a list of {name: array} dicts to `path`, with optional JSON metadata `about`."""
    # numpy forgets dtypes such as bfloat16, and a tensor's name need not be a valid member name.
    layout = [{name: str(array.dtype) for name, array in group.items()} for group in groups]
    members: dict[str, Any] = {}
    # A repeated array and a broadcast scalar are stored once. `short` maps the key of each such
    # array to the member that holds its values, and to its shape.
    first: dict[int, str] = {}
    short: dict[str, tuple[str, tuple[int, ...]]] = {}
    for number, group in enumerate(groups):
        for place, array in enumerate(group.values()):
            key = f"{number}.{place}"
            is_one_value = array.size > 1 and not any(array.strides)
            if first.setdefault(id(array), key) == key:
                members[key] = array.flat[:1] if is_one_value else array
            if is_one_value or first[id(array)] != key:
                short[key] = first[id(array)], array.shape
    members["index"] = np.array(json.dumps({"layout": layout, "about": about, "short": short}))
    with path.open("wb") as file:
        np.savez(file, **members)


def load(path: Path) -> tuple[list[Arrays], Any]:
    """Return the list of {name: array} dicts and the JSON metadata that `save` wrote.

    An array that appeared in several dicts is loaded once, and those dicts share it again.
    """
    with np.load(path, allow_pickle=False) as members:
        index, read = json.loads(str(members["index"])), cache(members.__getitem__)

        def array(key: str, dtype: str) -> Array:
            stored, shape = index.get("short", {}).get(key, (key, None))
            values = read(stored).view(dtype)
            return values if shape in (None, list(values.shape)) else np.broadcast_to(values, shape)

        groups = [
            {
                name: array(f"{number}.{place}", dtype)
                for place, (name, dtype) in enumerate(layout.items())
            }
            for number, layout in enumerate(index["layout"])
        ]
    return groups, index["about"]
