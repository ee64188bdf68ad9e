"""Turns what a model returns into a flat set of named outputs."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import torch

from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.frontends.torch.calling.containers import children, leaves
from trtbuild.recipe.schema.model import Outputs


def named(result: Any, wanted: Outputs, inputs: Container[str]) -> dict[str, Any]:
    """Flatten a model's result into tensors by output name, as the recipe's `outputs` asks.

    A field with the same name as an input becomes `out_NAME`, since a plan's names must be unique.
    """
    tensors = {path: item for path, item in leaves(result) if torch.is_tensor(item)}
    if not tensors:
        raise RecipeError(
            "the model returns no tensor",
            fix="return tensors, or name another method with `model.method`",
            key=("model",),
        )
    is_a_sequence = isinstance(result, tuple | list) and not hasattr(result, "_asdict")
    has_fields = children(result) is not None and not is_a_sequence
    if isinstance(wanted, dict):
        return _renamed(tensors, wanted, has_fields=has_fields)
    if has_fields:
        picked = {path for n, name in enumerate(wanted) for path in _paths_under(name, tensors, n)}
        kept = (path for path in tensors if path in picked or not wanted)
        return _unique((f"out_{path}" if path in inputs else path, tensors[path]) for path in kept)
    if wanted and len(wanted) != len(tensors):
        places = (f"{path or 'output'} is {list(each.shape)}" for path, each in tensors.items())
        raise RecipeError(
            f"the model returns {len(tensors)} tensor(s); `outputs` names {len(wanted)}. "
            f"By position, {listed(places, 20)}",
            fix="give each of them a name, or pick some by their position: "
            f"`outputs: {{POSITION: {wanted[0]}}}`",
            key=("outputs",),
        )
    return dict(zip(wanted or map(_default_name, tensors), tensors.values(), strict=True))


def _default_name(path: str) -> str:
    return f"output_{path}" if path else "output"


def _renamed(
    tensors: dict[str, Any], wanted: dict[str, str], *, has_fields: bool
) -> dict[str, Any]:
    """Select and rename the model's outputs, following the recipe's `outputs: {old: new}`.

    If the model returns a tuple, `old` is an index or a default name, such as `1` or `output_1`.
    """
    if not has_fields:
        tensors = {_default_name(path): each for path, each in tensors.items()}
    outputs = []
    for key, new in wanted.items():
        old = _default_name(key) if not has_fields and key[:1].isdecimal() else key
        for path in _paths_under(old, tensors, key):
            outputs.append((new + path.removeprefix(old), tensors[path]))
    return _unique(outputs)


def _unique(outputs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the outputs by name, or raise if two have one name, since one would then be lost."""
    by_name = {}
    for name, tensor in outputs:
        if name in by_name:
            raise RecipeError(
                f"two of the model's outputs would be named `{name}`",
                fix="give each a name of its own, with `outputs: {FIELD: NAME}`",
                key=("outputs",),
            )
        by_name[name] = tensor
    return by_name


def _paths_under(name: str, tensors: dict[str, Any], key: int | str) -> list[str]:
    """Return the path of the tensor called `name`, or the paths of all tensors nested in it."""
    if found := [path for path in tensors if f"{path}.".startswith(f"{name}.")]:
        return found
    raise RecipeError(
        f"the model returns no field `{name}`, only {listed(tensors, 20)}",
        fix=suggest(name, tensors),
        key=("outputs", key),
    )
