"""YAML text to plain values that remember where they were written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trtbuild.errors import Key, RecipeError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # counted with aliases expanded
MAX_DEPTH = 32


class Text(str):
    """A string that knows the folder of its file, which is what a relative path starts from."""

    folder: Path


@dataclass(frozen=True)
class Document:
    values: dict[str, Any]
    places: dict[Key, str]

    def overlaid(self, other: Document) -> Document:
        """Mappings merge; lists and scalars replace."""
        return Document(_merge(self.values, other.values), self.places | other.places)

    def without(self, key: str) -> Document:
        return Document({k: v for k, v in self.values.items() if k != key}, self.places)


def locate(places: dict[Key, str], key: Key) -> str:
    """Where a key was written or, if it was not, its nearest parent."""
    while key and key not in places:
        key = key[:-1]
    return places.get(key, "recipe")


def read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"cannot read the recipe {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise RecipeError("this is no recipe: it is larger than 1 MiB", where=str(path))
    parser = _Parser(str(path), path.absolute().parent, numbered=True)
    values = parser.parse(content)
    if not isinstance(values, dict):
        raise RecipeError(
            "a recipe is a YAML mapping, and this file holds none",
            where=str(path),
            fix="the shortest recipe is `model: {onnx: model.onnx}`",
        )
    return Document(values, {(): str(path)} | parser.places)


def parse_value(text: str, place: str) -> Any:
    """A value typed on the command line."""
    return _Parser(place, Path.cwd(), numbered=False).parse(text)


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does and people expect."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


class _Parser:
    def __init__(self, label: str, folder: Path, *, numbered: bool) -> None:
        self.label, self.folder, self.numbered = label, folder, numbered
        self.places: dict[Key, str] = {}
        self.count = 0

    def parse(self, content: bytes | str) -> Any:
        try:
            self.loader = _Loader(content)
            root = self.loader.get_single_node()
            return None if root is None else self._value(root, ())
        except yaml.MarkedYAMLError as error:
            tab = "'\\t'" in (error.problem or "")
            raise RecipeError(
                f"this is not valid YAML: {error.problem}",
                where=self._place(error.problem_mark),
                fix="use spaces, not tabs" if tab else None,
            ) from error
        except yaml.YAMLError as error:
            raise RecipeError(
                "this is not UTF-8 text", where=self.label, fix="save the recipe as UTF-8"
            ) from error
        except (RecursionError, ValueError) as error:
            raise RecipeError(f"this is not valid YAML: {error}", where=self.label) from error

    def _value(self, node: yaml.Node, key: Key) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or len(key) > MAX_DEPTH:
            raise RecipeError(
                f"a recipe holds at most {MAX_VALUES} values, nested at most {MAX_DEPTH} deep",
                where=self._place(node.start_mark),
                fix="look for aliases that expand into one another",
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.places[(*key, index)] = self._place(item.start_mark)
            return [self._value(item, (*key, index)) for index, item in enumerate(node.value)]
        value = self.loader.construct_object(node)
        if value is None or isinstance(value, bool | int | float):
            return value
        text = Text(node.value)
        text.folder = self.folder
        return text

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name, place = name_node.value, self._place(name_node.start_mark)
            if not isinstance(name, str):
                raise RecipeError("a key must be a plain name", where=place)
            if name == "<<":
                many = isinstance(value_node, yaml.SequenceNode)
                for base in value_node.value if many else [value_node]:
                    if not isinstance(base, yaml.MappingNode):
                        raise RecipeError("`<<` takes a mapping", where=place)
                    inherited = self._value(base, (*key, "<<")) | inherited
            elif name in own:
                raise RecipeError(
                    f"`{name}` is written twice; it is also at {self.places[(*key, name)]}",
                    where=place,
                    fix="keep one of them",
                )
            else:
                self.places[(*key, name)] = place
                own[name] = self._value(value_node, (*key, name))
        return inherited | own

    def _place(self, mark: Any) -> str:
        return f"{self.label}:{mark.line + 1}" if self.numbered and mark else self.label


def _merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: _merge(base.get(key), value) for key, value in change.items()}
    return change
