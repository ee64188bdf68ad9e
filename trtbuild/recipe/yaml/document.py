"""Parses YAML into plain values, and records the file and line of every key."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trtbuild.errors import Key, RecipeError
from trtbuild.recipe.key_paths import has_key

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # Values are counted with YAML aliases expanded.
MAX_DEPTH = 32
_INTEGER = re.compile(r"[-+]?\d+(_\d{3})*")
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_CURLY_QUOTED = re.compile("[\u201c\u2018].*[\u201d\u2019]")
_NO_SPACE = "put a space after each `:`, and give all keys of a mapping the same indentation"
_YAML_FIXES = {
    "'\\t'": "use spaces, not tabs",
    "'`'": "remove the Markdown fence around the recipe",
    "alias": "put a value that starts with `*` in quotes",
    "escape": "put a Windows path in single quotes, or write it with `/`",
    "':'": _NO_SPACE,
    "mapping values": _NO_SPACE,
}


class RecipeString(str):
    """A string that remembers its recipe file's folder, so that relative paths can be resolved."""

    folder: Path


class IntegerKey(str):
    """An integer YAML key, such as the 0 in `{0: cat}`, which is held as a string while loading.

    It is converted back to an `int` before it is passed to the user's code.
    """


class SourceLine(str):
    """A `file:line` string for messages, which also remembers the file's absolute path."""

    file: Path


@dataclass(frozen=True)
class Document:
    """A parsed recipe file: its values, and the location of each key in `places`."""

    values: dict[str, Any]
    places: dict[Key, str]

    def overlaid(self, other: Document) -> Document:
        """Return this document merged with `other`, whose values win.

        Mappings are merged key by key. Lists and scalars are replaced whole.
        """
        values = _merge(self.values, other.values)
        kept = {key: place for key, place in self.places.items() if has_key(values, key)}
        return Document(values, kept | other.places)

    def without(self, key: str) -> Document:
        return Document({k: v for k, v in self.values.items() if k != key}, self.places)


def locate(places: dict[Key, str], key: Key) -> str:
    """Return the file and line of a key, or of its nearest parent if the key is not written."""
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
        raise RecipeError(
            "this file is larger than 1 MiB, so it cannot be a recipe", where=str(path)
        )
    parser = _Parser(str(path), path.absolute())
    values = parser.parse(content)
    if not isinstance(values, dict):
        raise RecipeError(
            "a recipe must be a YAML mapping of keys to values, but this file holds none",
            where=str(path),
            fix="the shortest recipe is `model: {onnx: model.onnx}`",
        )
    return Document(values, {(): parser.place(None)} | parser.places)


def parse_value(text: str, place: str, key: Key = ()) -> Any:
    """Parse a YAML value that was typed on the command line, as a recipe would have it at `key`."""
    return _Parser(place, None).parse(text, key)


class _Parser:
    def __init__(self, label: str, file: Path | None) -> None:
        self.label, self.file = label, file
        self.folder = file.parent if file else Path.cwd()
        self.places: dict[Key, str] = {}
        self.count = 0

    def parse(self, content: bytes | str, key: Key = ()) -> Any:
        try:
            text = _clean_text(content)
            self._refuse_if_too_large(text)
            self.loader = yaml.SafeLoader(text)
            root = self.loader.get_single_node()
            return None if root is None else self._value(root, key)
        except yaml.MarkedYAMLError as error:
            problem = " ".join(filter(None, [error.context, error.problem]))
            # An unclosed quote or bracket, or a key with no colon, is noticed lines later.
            is_unclosed = re.search("simple key|quoted scalar|flow (seq|map)", error.context or "")
            raise RecipeError(
                f"this is not valid YAML: {problem}",
                where=self.place(error.context_mark if is_unclosed else error.problem_mark),
                fix=next((fix for sign, fix in _YAML_FIXES.items() if sign in problem), None),
            ) from error
        except (yaml.YAMLError, UnicodeError) as error:
            raise RecipeError(
                "this is not UTF-8 text", where=self.label, fix="save the recipe as UTF-8"
            ) from error
        except RecursionError:
            raise _too_large(self.label) from None
        except (LookupError, ValueError) as error:  # Examples: `!!bool maybe`, or a huge integer.
            raise RecipeError(f"this is not valid YAML: {error}", where=self.label) from error

    def _refuse_if_too_large(self, text: str) -> None:
        """Reject a huge document early, using libyaml's fast parser.

        The pure Python parser has better error messages, but would take long to reach the limit.
        """
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML may lack libyaml.
        values, weights = 0.0, [1.0]
        with suppress(yaml.YAMLError):
            for event in yaml.parse(text, loader):
                if isinstance(event, yaml.NodeEvent):
                    values += weights[-1]
                if isinstance(event, yaml.CollectionStartEvent):
                    # In a mapping, a key and its value together count as one value.
                    weights.append(0.5 if isinstance(event, yaml.MappingStartEvent) else 1)
                elif isinstance(event, yaml.CollectionEndEvent):
                    weights.pop()
                if values > MAX_VALUES or len(weights) > 2 * MAX_DEPTH:
                    raise _too_large(self.place(event.start_mark))

    def _value(self, node: yaml.Node, key: Key) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or len(key) > MAX_DEPTH:
            raise _too_large(self.place(node.start_mark))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.places[(*key, index)] = self.place(item.start_mark)
            return [self._value(item, (*key, index)) for index, item in enumerate(node.value)]
        # A name, and each word of a command line, keeps its spelling, as `1.10` and `007` must.
        return self._scalar(node, is_text=key == ("name",) or key[:-1] == ("model", "program"))

    def _scalar(self, node: Any, *, is_text: bool) -> Any:
        """Convert a scalar. Unlike in YAML 1.1, `010` is ten, and `1e-3` is a number."""
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if kind == "null" or (kind == "bool" and not is_text):
            return self.loader.construct_object(node)
        if kind.startswith(("!", "python/")):
            raise RecipeError(
                f"a recipe allows no tags, but this value has the YAML tag `{kind}`",
                where=self.place(node.start_mark),
                fix="remove the YAML tag, and write a plain value",
            )
        if node.style is None and not is_text:
            if _INTEGER.fullmatch(node.value):
                return int(node.value)
            if _FLOAT.fullmatch(node.value):
                return float(node.value)
            if kind == "float" and ":" not in node.value:  # .inf
                return self.loader.construct_object(node)
        has_curly_quotes = node.style is None and _CURLY_QUOTED.fullmatch(node.value)
        text = RecipeString(node.value[1:-1] if has_curly_quotes else node.value)
        text.folder = self.folder
        return text

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        written: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name, place = name_node.value, self.place(name_node.start_mark)
            if not isinstance(name, str):
                raise RecipeError(
                    "a key must be a plain name, not a list or a mapping", where=place
                )
            if name_node.style is None and re.fullmatch(r"-?[1-9]\d{0,17}|0", name):
                name = IntegerKey(name)
            if value_node.value == "" and re.fullmatch(r"\w+:(?!0$)\S+", name):
                raise RecipeError(
                    f"YAML reads `{name}` as one word, not as a key and a value",
                    where=place,
                    fix=_NO_SPACE,
                )
            if name_node.tag.endswith(":merge"):
                many = isinstance(value_node, yaml.SequenceNode)
                for base in value_node.value if many else [value_node]:
                    if not isinstance(base, yaml.MappingNode):
                        raise RecipeError(
                            "the YAML merge key `<<` needs a mapping as its value", where=place
                        )
                    inherited = self._value(base, (*key, "<<")) | inherited
            elif name in written:
                raise RecipeError(
                    f"`{name}` is written twice; it is also at {self.places[(*key, name)]}",
                    where=place,
                    fix="keep one of them",
                )
            else:
                self.places[(*key, name)] = place
                written[name] = self._value(value_node, (*key, name))
        return inherited | written

    def place(self, mark: Any) -> str:
        if self.file is None:
            return self.label
        place = SourceLine(f"{self.label}:{mark.line + 1}" if mark else self.label)
        place.file = self.file
        return place


def _clean_text(content: bytes | str) -> str:
    """Decode the text, and clean up the non-breaking and trailing spaces that pasting adds."""
    if isinstance(content, bytes):
        content = content.decode(json.detect_encoding(content))
    return re.sub(r"(?<![ \t])[ \t]+(?=\r?\n|\Z)", "", content.replace("\xa0", " "))


def _too_large(place: str) -> RecipeError:
    return RecipeError(
        f"this file is too large or too deeply nested: a recipe holds at most {MAX_VALUES} "
        f"values, nested at most {MAX_DEPTH} deep",
        where=place,
        fix="look for aliases that expand into one another",
    )


def _merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: _merge(base.get(key), value) for key, value in change.items()}
    return change
