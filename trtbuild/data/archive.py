"""Groups of named arrays in one .npz file, whatever their names and dtypes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.data import Arrays


def save(path: Path, groups: Sequence[Arrays], about: Any = None) -> None:
    """Write the groups, and beside them any JSON value that describes them."""
    # numpy forgets dtypes such as bfloat16, and a tensor's name need not be a valid member name.
    layout = [{name: str(array.dtype) for name, array in group.items()} for group in groups]
    members: dict[str, Any] = {"index": np.array(json.dumps({"layout": layout, "about": about}))}
    for number, group in enumerate(groups):
        members |= {f"{number}.{place}": array for place, array in enumerate(group.values())}
    with path.open("wb") as file:
        np.savez(file, **members)


def load(path: Path) -> tuple[list[Arrays], Any]:
    with np.load(path, allow_pickle=False) as members:
        index = json.loads(str(members["index"]))
        groups = [
            {
                name: members[f"{number}.{place}"].view(dtype)
                for place, (name, dtype) in enumerate(layout.items())
            }
            for number, layout in enumerate(index["layout"])
        ]
    return groups, index["about"]
