"""Validates a parsed document as a recipe, and rewords pydantic's errors for users."""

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
        # A misspelt key also causes a "missing" error. Report the misspelling, which is the cause.
        problems = sorted(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _explain(problems[0], document) from None
    recipe._places = document.places
    return recipe


def dotted(key: Key) -> str:
    """Format a key path for a message, as in `profiles[0].batch`."""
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
        if kind == "string_type" and isinstance(problem["input"], bool):
            fix = "YAML reads yes, no, on and off as true or false; put it in quotes"
    else:
        what = f"`{name}` {problem['msg'].removeprefix('Input ')}, and is `{given}`"
    return RecipeError(what, where=locate(document.places, key), fix=fix, key=key)


def _nearest_key(key: Key) -> str:
    """Suggest a fix for an unknown key: the section it belongs in, or the closest spelling."""
    word, siblings = str(key[-1]), _keys_at(key[:-1])
    matches = [each for each in known_keys() if each.rpartition(".")[2] == word]
    return f"did you mean `{matches[0]}`?" if len(matches) == 1 else suggest(word, siblings)


def known_keys(section: type[BaseModel] = Recipe) -> Iterator[str]:
    """Yield every recipe key in dotted form, such as `builder.workspace`.

    Keys below a name that the user chooses, such as `inputs.NAME.shape`, are left out.
    """
    for name, field in section.model_fields.items():
        yield (name := field.alias or name)
        inner = _section_in(field.annotation)
        if inner and typing.get_origin(field.annotation) not in (dict, tuple):
            yield from (f"{name}.{each}" for each in known_keys(inner))


def _keys_at(key: Key) -> list[str]:
    """Return the valid keys of the section at `key`."""
    section: type[BaseModel] = Recipe
    for part in key:  # A part that is not a field is a list index or a user-chosen name.
        field = section.model_fields.get(str(part))
        section = (field and _section_in(field.annotation)) or section
    names = [field.alias or name for name, field in section.model_fields.items()]
    return names if key else [*names, *_READ_BEFORE_VALIDATION]


def _section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the first pydantic model inside a type annotation, or None."""
    if inner := typing.get_args(annotation):
        return next(filter(None, map(_section_in, inner)), None)
    is_section = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return annotation if is_section else None
