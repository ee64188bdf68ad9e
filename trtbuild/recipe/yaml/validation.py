"""From a document to a recipe, with pydantic's complaints put in a user's words."""

from __future__ import annotations

import re
import textwrap
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from trtbuild.errors import Key, RecipeError, suggest
from trtbuild.recipe.schema.root import Recipe
from trtbuild.recipe.yaml.document import Document, locate

_READ_BEFORE_VALIDATION = ("extends", "matrix")
_EXPECTED = {
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "tuple_type": "a list",
    "path_type": "a path",
    "string_type": "a name",
}


def validate(document: Document) -> Recipe:
    try:
        recipe = Recipe.model_validate(document.values)
    except ValidationError as failure:
        # A misspelt key also shows up as a missing one, and the misspelling is the better news.
        problems = sorted(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _explain(problems[0], document) from None
    recipe._places = document.places
    return recipe


def dotted(key: Key) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in key).removeprefix(".")


def _explain(problem: Any, document: Document) -> RecipeError:
    key, kind, given = problem["loc"], problem["type"], problem["input"]
    name, fix, given = dotted(key), None, textwrap.shorten(str(given), 80, placeholder=" ...")
    if kind == "extra_forbidden":
        what, fix = f"unknown key `{name}`", _nearest_key(key)
    elif kind == "missing":
        what = f"`{name}` is missing"
    elif kind == "literal_error":
        what = f"`{name}` cannot be `{given}`"
        fix = suggest(given, re.findall(r"'([^']*)'", problem["ctx"]["expected"]))
    elif kind == "value_error":
        what = f"`{name}`: {problem['ctx']['error']}"
    elif kind in _EXPECTED:
        what = f"`{name}` should be {_EXPECTED[kind]}, not `{given}`"
        fix = "YAML reads yes, no, on and off as true or false; put it in quotes"
        fix = fix if kind == "string_type" and isinstance(problem["input"], bool) else None
    else:
        what = f"`{name}` {problem['msg'].removeprefix('Input ')}, and is `{given}`"
    return RecipeError(what, where=locate(document.places, key), fix=fix, key=key)


def _nearest_key(key: Key) -> str:
    """A key that is spelt right but sits in the wrong section is shown its own."""
    word, siblings = str(key[-1]), _keys_at(key[:-1])
    homes = [each for each in known_keys() if each.rpartition(".")[2] == word]
    return f"did you mean `{homes[0]}`?" if len(homes) == 1 else suggest(word, siblings)


def known_keys(section: type[BaseModel] = Recipe) -> Iterator[str]:
    """Every dotted key that has no name of the user's in it."""
    for name, field in section.model_fields.items():
        yield (name := field.alias or name)
        inner = _section_in(field.annotation)
        if inner and typing.get_origin(field.annotation) not in (dict, tuple):
            yield from (f"{name}.{each}" for each in known_keys(inner))


def _keys_at(key: Key) -> list[str]:
    section: type[BaseModel] = Recipe
    for part in key:  # parts that are no field are list indices, or names that the user chose
        field = section.model_fields.get(str(part))
        section = (field and _section_in(field.annotation)) or section
    names = [field.alias or name for name, field in section.model_fields.items()]
    return names if key else [*names, *_READ_BEFORE_VALIDATION]


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if inner := typing.get_args(annotation):
        return next(filter(None, map(_section_in, inner)), None)
    is_section = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return annotation if is_section else None
