"""Reads class names from a file or the model's metadata, and checks how many there are."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs
import yaml

from trtbuild.data.text_files import lines_of
from trtbuild.errors import RecipeError, first_line, listed
from trtbuild.graph import walk
from trtbuild.graph.sizes import shapes
from trtbuild.recipe.schema.processing import CLASSES
from trtbuild.records.labels import class_names

_MAX_FILE_BYTES = 1 << 24
_FORMAT_FIX = "write one name per line, in class order, with no header"
_SEPARATORS = "\t,;|:"


@dataclass(frozen=True)
class Labels:
    names: Sequence[str]
    file: Path | None
    """The `--labels` file. None if the names come from the source model's metadata."""

    @classmethod
    def of(cls, file: Path | None, metadata: Mapping[str, str]) -> Labels:
        names = _read(file) if file else class_names(metadata)
        return cls([unicodedata.normalize("NFC", " ".join(n.split())) or "?" for n in names], file)

    def require_count(self, counts: Sequence[object]) -> None:
        """Raise unless the number of class names is in `counts`, the model's possible class counts.

        Having no class names at all is accepted.
        """
        if self.names and len(self.names) not in counts:
            classes = " or ".join(map(str, dict.fromkeys(counts))) or "no output with"
            raise RecipeError(
                f"{self.file or 'the metadata of the source model'} has {len(self.names)} "
                f"class name(s), but the model has {classes} classes",
                fix=_FORMAT_FIX if self.file else "give the right names with `--labels FILE`",
            )


def classes_of_detector(graph: gs.Graph) -> int | None:
    """Return the number of classes of an object detector whose graph has `postprocess.nms` added.

    Return None if the graph does not show a fixed number.
    """
    shapes.infer(graph)
    (tensor,) = (each for each in graph.outputs if each.name == CLASSES)
    while (node := walk.producer(tensor)) and node.op != "ArgMax" and node.inputs:
        tensor = node.inputs[1 if node.op == "Where" else 0]
    if node is None or node.op != "ArgMax" or not node.inputs[0].shape:
        return None
    size = node.inputs[0].shape[node.attrs.get("axis", 0)]
    return size if isinstance(size, int) else None


def _read(path: Path) -> list[str]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise RecipeError(f"{path} is over 16 MiB, which is too long for a list of class names")
    lines = list(lines_of(path))
    is_structured = path.suffix.lower() in (".json", ".yaml", ".yml")
    names = _from_document("".join(lines), path) if is_structured else _from_lines(lines, path)
    if not names:
        raise RecipeError(f"{path} holds no class names", fix=_FORMAT_FIX)
    return names


def _from_lines(lines: list[str], path: Path) -> list[str]:
    """Return the class names in the lines of a text file.

    The file may have one name per line, a table with a column of class indices, or a single line in
    DeepStream's format, such as `cat;dog`.
    """
    rows = [line.strip().rstrip(",;") for line in lines if line.strip(" \t\n,;")]
    if len(rows) == 1:
        return [name for name in re.split("[;\t]", rows[0]) if name.strip()]
    try:
        for separator, column in product(_SEPARATORS, (0, -1)):
            if names := _from_table(rows, separator, column, path):
                return names
        is_csv = path.suffix.lower() == ".csv"
        return [", ".join(_cells(row, ",")) for row in rows] if is_csv else rows
    except csv.Error as error:
        raise RecipeError(f"{path} cannot be parsed: {error}", fix=_FORMAT_FIX) from error


def _from_table(rows: list[str], separator: str, column: int, path: Path) -> list[str]:
    """Return the class names in a table whose rows look like `0,cat`, ordered by class index.

    Return an empty list if the column at position `column` does not hold class indices.
    """
    table = (_cells(row, separator) for row in reversed(rows))
    body = list(
        takewhile(lambda cells: len(cells) > 1 and cells[column].strip().isdecimal(), table)
    )
    numbers = [cells.pop(column).strip() for cells in body]
    if len(body) < 2 or not _by_number([(number, number) for number in numbers]):
        return []
    header = _cells(rows[-len(body) - 1], separator) if len(body) < len(rows) else []
    if len(header) > 2:
        del header[column]
        named = [n for n, cell in enumerate(header) if re.search("(?i)name|label|class", cell)]
        if len(named) != 1:
            raise RecipeError(
                f"{path} has the columns {listed(header)}, and any of them could hold the names",
                fix="rename the column of class names to `name`, and remove the other text columns",
            )
        body = [cells[named[0] : named[0] + 1] for cells in body]
    return _by_number(list(zip(numbers, map(", ".join, body), strict=True)))


def _cells(row: str, separator: str) -> list[str]:
    return next(csv.reader([row], delimiter=separator, skipinitialspace=True))


def _from_document(text: str, path: Path) -> list[str]:
    """Return the class names in a JSON or YAML file, or an empty list if it has none.

    The names may be a list, or a mapping from class index to name. Either may be at the top level,
    or under the key `names` or `id2label`.
    """
    try:
        # With this loader every value is text, so that a class named `no` or `1.0` stays as it is.
        names: Any = yaml.load(text.expandtabs(1), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise RecipeError(
            f"{path} cannot be parsed: {first_line(error)}", fix=_FORMAT_FIX
        ) from error
    if isinstance(names, dict):
        names = names.get("names", names.get("id2label", names))
    if isinstance(names, dict):
        names = _by_number(list(names.items()))
    return names if isinstance(names, list) and all(isinstance(n, str) for n in names) else []


def _by_number(pairs: list[tuple[str, str]]) -> list[str]:
    """Return the names from (index, name) pairs, in index order.

    Return an empty list unless the indices are consecutive and start at 0 or 1.
    """
    names = {int(number): name for number, name in pairs if re.fullmatch(r"\d{1,9}", number)}
    first = min(names, default=0)
    if first > 1 or sorted(names) != list(range(first, first + len(pairs))):
        return []
    return [names[number] for number in sorted(names)]
