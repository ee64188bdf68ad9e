"""Loads a recipe file, and applies its `extends`, its `matrix` and the `--set` overrides."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtbuild.errors import Key, RecipeError
from trtbuild.recipe.schema.fields import absolute
from trtbuild.recipe.schema.root import Recipe
from trtbuild.recipe.yaml.document import MAX_DEPTH, MAX_VALUES, Document, locate, parse_value, read
from trtbuild.recipe.yaml.validation import validate

MAX_COMBINATIONS = 1024
MAX_BASES = 32


def load_recipe(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a YAML recipe. Given the path of an `.onnx` file, make a default recipe for it.

    `overrides` maps dotted keys to values, as `--set` does: `{"builder.workspace": "1GiB"}`.
    """
    recipes = load_recipes(path, overrides)
    if len(recipes) > 1:
        raise RecipeError(
            f"this file's `matrix` makes {len(recipes)} recipes, but one is needed here",
            where=str(path),
            fix="give each `matrix` key a single value, with `--set KEY=VALUE` or `overrides`",
        )
    return recipes[0]


def load_recipes(
    path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> list[Recipe]:
    """Read a recipe file, and return one recipe per combination of its `matrix` values, if any."""
    path = Path(path)
    return recipes_of(_read_with_bases(path, ()), path.stem, overrides or {})


def recipes_of(document: Document, name: str, overrides: Mapping[str, Any]) -> list[Recipe]:
    """Turn a parsed YAML file into validated recipes, one per combination of its `matrix` values.

    `overrides` are applied first. `name` is used if the file gives the recipe no name.
    """
    for key, value in overrides.items():
        document = _assigned(document, key, value, f"--set {key}")
    if document.values.get("precision", "") is None:  # A template's variable was probably unset.
        raise RecipeError(
            "`precision` has no value",
            where=locate(document.places, ("precision",)),
            fix="name one, such as `precision: fp32`",
        )
    if document.values.get("name") is None:
        document = document.overlaid(Document({"name": name}, {}))
    axes = {k: v for k, v in _matrix(document).items() if k not in overrides}
    recipes = [
        validate(_combination(document, dict(zip(axes, choice, strict=True))))
        for choice in itertools.product(*(enumerate(values) for values in axes.values()))
    ]
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise RecipeError(
            "the matrix lists a value twice, so two builds get the same name",
            fix="remove the duplicate",
            where=locate(document.places, ("matrix",)),
        )
    return recipes


def parse_override(setting: str) -> tuple[str, Any]:
    """Split the KEY=VALUE of a `--set` option, and parse the value as YAML."""
    key, equals, value = setting.partition("=")
    if not equals:
        raise RecipeError(f"`--set {setting}` has no value", fix="write --set KEY=VALUE")
    key = key.strip()
    if key == "name":
        return key, value.strip()
    return key, parse_value(value, f"--set {key}", tuple(key.split(".")))


def _read_with_bases(path: Path, children: tuple[Path, ...]) -> Document:
    """Read a recipe file, and merge it over the files that it `extends`.

    `children` lists the files that led to this one, so that a cycle can be detected.
    """
    if path.suffix.lower() == ".onnx":
        return Document({"model": {"onnx": str(path)}}, {(): str(path)})
    document = read(path)
    if (base := document.values.get("extends")) is None:
        return document.without("extends")
    where, chain = document.places[("extends",)], (*children, path.resolve())
    if not isinstance(base, str):
        raise RecipeError(
            f"`extends` should be the path of one recipe, but is a {type(base).__name__}",
            where=where,
        )
    base_path = Path(absolute(base))
    if base_path.resolve() in chain:
        cycle = " -> ".join(each.name for each in (*chain, base_path))
        raise RecipeError(f"these recipes extend each other in a cycle: {cycle}", where=where)
    if len(chain) > MAX_BASES:
        raise RecipeError(f"`extends` goes through more than {MAX_BASES} files", where=where)
    if not base_path.is_file():
        raise RecipeError(f"`extends` names {base_path}, which does not exist", where=where)
    # The name is not inherited: two recipes would overwrite each other's files.
    inherited = _read_with_bases(base_path, chain).without("name")
    merged = inherited.overlaid(document.without("extends"))
    # Record each base file, so that it counts as a source even if all of its keys are overridden.
    bases = {key: place for key, place in inherited.places.items() if key[:1] == ("extends",)}
    bases = {("extends", len(chain)): inherited.places[()]} | bases
    return Document(merged.values, bases | merged.places)


def _matrix(document: Document) -> dict[str, list[Any]]:
    matrix, where = document.values.get("matrix") or {}, locate(document.places, ("matrix",))
    lists = matrix if isinstance(matrix, dict) else {"matrix": None}
    if wrong := [key for key, values in lists.items() if not (values and isinstance(values, list))]:
        raise RecipeError(
            f"`{wrong[0]}` has the wrong kind of value: `matrix` maps keys to lists of values",
            where=where,
            fix="for example: matrix: {precision: [fp32, fp16], builder.tf32: [true, false]}",
        )
    limit = min(MAX_COMBINATIONS, max(10 * MAX_VALUES // len(document.places), 1))
    if (count := math.prod(map(len, matrix.values()))) > limit:
        raise RecipeError(f"the matrix makes {count} builds; the limit is {limit}", where=where)
    return matrix


def _combination(document: Document, choice: dict[str, tuple[int, Any]]) -> Document:
    """Return the document with one combination of `matrix` values applied.

    The values are also appended to the recipe's name, as in `resnet-fp16`.
    """
    labels = []
    for key, (index, value) in choice.items():
        document = _assigned(document, key, value, locate(document.places, ("matrix", key, index)))
        label = str(index if isinstance(value, dict | list) else value).lower()
        labels.append(re.sub(r"[^\w.+-]+", "_", label))
    if labels:
        name = "-".join([str(document.values["name"]), *labels])
        document = Document(document.values | {"name": name}, document.places)
    return document.without("matrix")


def _assigned(document: Document, dotted_key: str, value: Any, place: str) -> Document:
    """Return the document with `value` set at a dotted key.

    A name that contains dots must be quoted, as in `inputs."input.1".range`.
    """
    parts = re.findall(r"""(["'])(.*?)\1|([^.\[\]]+)""", dotted_key)
    key: Key = tuple(int(bare) if bare.isdecimal() else bare or quoted for _, quoted, bare in parts)
    if not 0 < len(key) <= MAX_DEPTH:
        raise RecipeError(
            f"`{dotted_key}` is not a valid key",
            where=place,
            fix="write it like `builder.workspace`",
        )
    if key[0] == "extends":
        raise RecipeError(
            "`extends` cannot be overridden, and works only in the file itself", where=place
        )
    kept = {k: where for k, where in document.places.items() if k[: len(key)] != key}
    return Document(_with_value(document.values, key, value, place), kept | {key: place})


def _with_value(holder: Any, key: Key, value: Any, place: str) -> Any:
    """Return a copy of `holder` with `value` at `key`, creating mappings and lists as needed."""
    if not key:
        return value
    head, rest = key[0], key[1:]
    if isinstance(holder, dict) and head == 0 and "0" not in holder:
        holder = [holder]  # A single profile may be written without its list.
    if isinstance(head, int) and not isinstance(holder, dict):
        items = holder if isinstance(holder, list) else []
        if head > len(items):
            raise RecipeError(
                f"the list being overridden has no entry {head}",
                where=place,
                fix=f"use an index up to {len(items)}",
            )
        old = items[head] if head < len(items) else None
        return [*items[:head], _with_value(old, rest, value, place), *items[head + 1 :]]
    if isinstance(holder, list):
        raise RecipeError(
            f"`{head}` is inside a list; put an index before it, as in `profiles.0.batch`",
            where=place,
        )
    mapping = holder if isinstance(holder, dict) else {}
    return mapping | {str(head): _with_value(mapping.get(str(head)), rest, value, place)}
