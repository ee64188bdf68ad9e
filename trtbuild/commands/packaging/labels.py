"""Class names for a server: read from a file or the source, and counted against the model."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs
import yaml

from trtbuild.data.text_files import lines_of
from trtbuild.errors import RecipeError, first_line
from trtbuild.graph import shapes, walk
from trtbuild.recipe.processing import CLASSES
from trtbuild.records.labels import class_names

_LARGEST_FILE = 1 << 24  # bytes
_ONE_A_LINE = "write one name a line, in the order of the classes, with no title"
_NUMBERED = re.compile(r"(\d{1,7}) *[\t,;:|]\s*(\S.*)")


@dataclass(frozen=True)
class Labels:
    names: Sequence[str]
    file: Path | None
    """The `--labels` file. None if the names come from the source's metadata."""

    @classmethod
    def of(cls, file: Path | None, metadata: Mapping[str, str]) -> Labels:
        names = _read(file) if file else class_names(metadata)
        return cls([unicodedata.normalize("NFC", " ".join(n.split())) or "?" for n in names], file)

    def require_count(self, counts: Sequence[object]) -> None:
        """Raise unless there are no names, or as many as one of the possible numbers of classes."""
        if self.names and len(self.names) not in counts:
            classes = " or ".join(map(str, dict.fromkeys(counts))) or "no output of"
            raise RecipeError(
                f"{self.file or 'the metadata of the source'} has {len(self.names)} class name(s), "
                f"and the model has {classes} classes",
                fix=_ONE_A_LINE if self.file else "give the right names with `--labels FILE`",
            )


def classes_of_detector(graph: gs.Graph) -> int | None:
    """Return the number of scores that `postprocess.nms` picks a class from, if it is fixed."""
    shapes.infer(graph)
    (tensor,) = (each for each in graph.outputs if each.name == CLASSES)
    while (node := walk.producer(tensor)) and node.op != "ArgMax" and node.inputs:
        tensor = node.inputs[1 if node.op == "Where" else 0]
    if node is None or node.op != "ArgMax" or not node.inputs[0].shape:
        return None
    size = node.inputs[0].shape[node.attrs.get("axis", 0)]
    return size if isinstance(size, int) else None


def _read(path: Path) -> list[str]:
    if path.stat().st_size > _LARGEST_FILE:
        raise RecipeError(f"{path} is over 16 MiB, which is too long for a list of class names")
    lines = list(lines_of(path))
    is_structured = path.suffix.lower() in (".json", ".yaml", ".yml")
    names = _from_document("".join(lines), path) if is_structured else _from_lines(lines, path)
    if not names:
        raise RecipeError(f"{path} holds no class names", fix=_ONE_A_LINE)
    return names


def _from_lines(lines: list[str], path: Path) -> list[str]:
    """Read one name a line, lines such as `0,cat` below any title, or DeepStream's `cat;dog`."""
    rows = [line.strip() for line in lines if line.strip(" \t\n,;")]
    if len(rows) == 1:
        rows = [name for name in re.split("[;\t]", rows[0]) if name.strip()]
    matches = [_NUMBERED.fullmatch(row) for row in rows]
    numbered = [(match[1], match[2].rstrip(",;")) for match in matches if match]
    if len(numbered) > 1 and all(matches[-len(numbered) :]):
        rows = _by_number(numbered) or rows
    if path.suffix.lower() != ".csv":
        return rows
    return [",".join(next(csv.reader([row.rstrip(",;")]))) for row in rows]


def _from_document(text: str, path: Path) -> list[str]:
    """Read a list, or a mapping by number, as it is or under Ultralytics' or transformers' key."""
    try:
        # With this loader every value is text, so that a class named `no` or `1.0` stays as it is.
        names: Any = yaml.load(text.expandtabs(1), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise RecipeError(
            f"{path} cannot be parsed: {first_line(error)}", fix=_ONE_A_LINE
        ) from error
    if isinstance(names, dict):
        names = names.get("names", names.get("id2label", names))
    if isinstance(names, dict):
        names = _by_number(list(names.items()))
    return names if isinstance(names, list) and all(isinstance(n, str) for n in names) else []


def _by_number(pairs: list[tuple[str, str]]) -> list[str]:
    """Return the names in order, or none unless their numbers count up from 0 or 1."""
    names = {int(number): name for number, name in pairs if number.isdecimal()}
    first = min(names, default=0)
    if first > 1 or sorted(names) != list(range(first, first + len(pairs))):
        return []
    return [names[number] for number in sorted(names)]
