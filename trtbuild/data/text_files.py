"""Reads the texts of plain text files, tables and JSON Lines, one sample at a time."""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trtbuild.data import files
from trtbuild.errors import Key, RecipeError, first_line, fix_for_unreadable, listed
from trtbuild.recipe.schema.media import Text

Rows = Iterator[tuple[int, list[str]]]
"""An iterator of (line number, texts or cells) for the rows of a file."""
LONGEST_LINE = 1 << 20  # This is counted in characters.
_PREVIEW_LINES = 100  # These lines are searched for a header and a likely text column.
_SEPARATORS = "\t,;|"
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")


def samples(source: Text, key: Key) -> Iterator[tuple[str, list[str]]]:
    """Yield each text or pair of texts, with a label that names its file and line."""
    for file in files.of("text", source.text, (*key, "text")):
        for number, texts in _TextFile(file, source.column, key).rows():
            if any(texts := [unicodedata.normalize("NFC", text).strip() for text in texts]):
                yield f"line {number} of {file}", texts


def lines_of(file: Path, key: Key = ()) -> Iterator[str]:
    """Yield the lines of a UTF-8, UTF-16 or UTF-32 file, with or without a byte order mark."""
    try:
        with file.open("rb") as raw:
            preview = raw.read(4)
        if preview and (fix := fix_for_unreadable(file)):
            raise RecipeError(f"{file} is only a placeholder for the real file", fix=fix, key=key)
        with file.open(encoding=json.detect_encoding(preview), errors="surrogateescape") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(LONGEST_LINE + 1), ""), 1):
                if re.search("[\0\udc80-\udcff]", line):
                    raise RecipeError(
                        f"line {number} of {file} is not UTF-8 text",
                        fix="save the file as UTF-8",
                        key=key,
                    )
                if len(line) > LONGEST_LINE:
                    raise RecipeError(
                        f"line {number} of {file} has more than {LONGEST_LINE:,} characters",
                        fix="put each item on its own line",
                        key=key,
                    )
                yield line
    except (OSError, UnicodeError) as error:
        raise RecipeError(f"{file} cannot be read as text: {first_line(error)}", key=key) from error


class _TextFile:
    def __init__(self, path: Path, columns: Sequence[int | str], key: Key) -> None:
        self.path, self.columns, self.key = path, columns, key

    def rows(self) -> Rows:
        suffix = self.path.suffix.lower()
        if suffix in files.UNREADABLE["text"]:
            raise RecipeError(
                f"{self.path} is not a text file",
                fix="save it as uncompressed CSV or JSON Lines, and choose a `column` from it",
                key=self.key,
            )
        rest = lines_of(self.path, self.key)
        preview = list(islice(rest, _PREVIEW_LINES))
        if suffix in _JSON:
            return self._json_rows(chain(preview, rest))
        if self.columns:
            return self._table_rows(preview, rest)
        if suffix in _TABLES and "".join(preview).strip():
            raise self._needs_column("is a table", _preview_columns(preview))
        return self._plain_rows(preview, rest)

    def _plain_rows(self, preview: list[str], rest: Iterable[str]) -> Rows:
        """Yield each line as a sample. A tab separates the two texts of a pair."""
        if _has_label_column(preview):
            raise self._needs_column("has a column of labels or numbers", _preview_columns(preview))
        for number, line in enumerate(chain(preview, rest), 1):
            texts = [part for part in line.split("\t") if part.strip()]
            if len(texts) > 2:
                problem = f"has {len(texts)} columns in line {number}"
                raise self._needs_column(problem, _preview_columns([*preview, line]))
            yield number, texts

    def _table_rows(self, preview: list[str], rest: Iterable[str]) -> Rows:
        if not any(map(_has_text, preview)):
            if any(map(_has_text, rest)):
                raise RecipeError(
                    f"the first {_PREVIEW_LINES} lines of {self.path} are empty",
                    fix="remove them, so that the table starts near the top",
                    key=self.key,
                )
            return
        start, separator = self._first_row(preview)
        rows = self._cells(chain(preview[start:], rest), separator, start)
        _, first = next(rows)
        names = _folded(first)
        while not names[-1]:
            names.pop()
        places = [self._column_index(column, names) for column in self.columns]
        if isinstance(self.columns[0], int):  # The table has no header.
            rows = chain([(start + 1, first)], rows)
        for number, cells in rows:
            if len(cells) < len(names) or "".join(cells[len(first) :]).strip():
                raise RecipeError(
                    f"line {number} of {self.path} has {len(cells)} cell(s), but line {start + 1} "
                    f"has {len(first)}",
                    fix="remove the line if it is not a sample. Text with a separator or a line "
                    "break needs a CSV file with quotes, or JSON Lines",
                    key=self.key,
                )
            yield number, [cells[place] for place in places]

    def _first_row(self, preview: list[str]) -> tuple[int, str]:
        """Return the line index of a table's first row, and the separator between its cells.

        The first row is the header, if there is one. Any title lines above it are skipped.
        """
        if isinstance(self.columns[0], int):
            start = next(index for index, line in enumerate(preview) if _has_text(line))
            return start, _separator(preview[start])
        wanted = set(_folded(map(str, self.columns)))
        headers = [n for n, line in enumerate(preview) if wanted <= set(_folded(_split(line)))]
        if not headers:
            raise self._no_such_column(_preview_columns(preview))
        # A title may be the name of a column too, but it has only one cell.
        start = next((n for n in headers if sum(map(bool, _split(preview[n]))) > 1), headers[0])
        return start, _separator(preview[start])

    def _column_index(self, column: int | str, names: list[str]) -> int:
        if isinstance(column, int):
            if column > len(names):
                raise RecipeError(
                    f"{self.path} has {len(names)} column(s), so there is no column {column}",
                    key=(*self.key, "column"),
                )
            return column - 1
        (name,) = _folded([column])
        if name not in names:  # A stray quote in the header can hide the name.
            raise self._no_such_column({each: [] for each in names})
        if names.count(name) > 1:
            raise RecipeError(
                f"{self.path} has {names.count(name)} columns named `{column}`",
                fix="rename all but one",
                key=(*self.key, "column"),
            )
        return names.index(name)

    def _cells(self, lines: Iterable[str], separator: str, skipped: int) -> Rows:
        """Parse CSV or TSV lines, and yield (line number, cells) for each row that is not blank.

        `skipped` is the number of lines in the file before `lines`.
        """
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        # Tab-separated data sets, such as GLUE's, leave a quote that starts a sentence unescaped.
        has_tabs = separator == "\t"
        reader = csv.reader(
            lines,
            delimiter=separator,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if has_tabs else csv.QUOTE_MINIMAL,
            strict=True,
        )
        number = skipped + 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield number, list(map(_unquoted, cells)) if has_tabs else cells
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise RecipeError(
                f"line {number} of {self.path} is not valid CSV: {error}",
                fix='if a cell contains ", enclose the cell in quotes and double each " inside it, '
                'as in "a ""b"" c"',
                key=self.key,
            ) from error

    def _json_rows(self, lines: Iterable[str]) -> Rows:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            label = f"line {number} of {self.path}"
            try:
                record = json.loads(line)
                fields = dict(_flattened(record)) if isinstance(record, dict) else None
            except (ValueError, RecursionError):
                record = fields = None
            if isinstance(record, str) and not self.columns:
                yield number, [record]
            elif fields is None:
                raise RecipeError(
                    f"{label} is not a whole JSON object",
                    fix="write one JSON object per line; `jq -c '.[]'` converts a JSON array",
                    key=self.key,
                )
            else:
                yield number, self._json_texts(fields, label)

    def _json_texts(self, fields: Mapping[str, Any], label: str) -> list[str]:
        texts = {name: [value] for name, value in fields.items() if isinstance(value, str)}
        if not self.columns:
            raise self._needs_column("holds JSON objects", texts)
        found = []
        for column in map(str, self.columns):
            if column not in fields:
                raise self._no_such_column(texts, label)
            value = "" if fields[column] is None else fields[column]
            if not isinstance(value, str):
                raise RecipeError(
                    f"`{column}` in {label} holds {json.dumps(value)[:40]}, which is not text",
                    fix=_advice(texts),
                    key=(*self.key, "column"),
                )
            found.append(value)
        return found

    def _needs_column(self, problem: str, columns: Mapping[Any, list[str]]) -> RecipeError:
        return RecipeError(
            f"{self.path} {problem}, and the recipe does not say which column holds the text",
            fix=_advice(columns),
            key=self.key,
        )

    def _no_such_column(self, columns: Mapping[Any, list[str]], label: str = "") -> RecipeError:
        missing = [each for each in self.columns if each not in columns] or self.columns
        return RecipeError(
            f"{label or self.path} has no column {listed(f'`{each}`' for each in missing)}",
            fix=_advice(columns),
            key=(*self.key, "column"),
        )


def _separator(line: str) -> str:
    """Guess a table's cell separator from one line.

    This is a tab if the line has one, and otherwise the separator that gives the most cells.
    """
    if "\t" in line.strip():
        return "\t"
    return max(_SEPARATORS, key=lambda each: len(_split(line, each)))


def _split(line: str, separator: str = "") -> list[str]:
    start = line[:4096]  # This fits any header, and is below the csv module's cell limit.
    cells = next(
        csv.reader([start], delimiter=separator or _separator(line), skipinitialspace=True)
    )
    return [cell.strip() for cell in cells]


def _has_text(line: str) -> bool:
    """Return whether a table's line has a cell that is not empty."""
    return any(_split(line))


def _folded(names: Iterable[str]) -> list[str]:
    return [unicodedata.normalize("NFC", " ".join(name.split())).casefold() for name in names]


def _unquoted(cell: str) -> str:
    match = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return match[1].replace('""', '"') if match else cell


def _flattened(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted path, value) for each field of a nested JSON object, as in `translation.en`."""
    for name, value in record.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")


def _has_label_column(preview: list[str]) -> bool:
    """Return whether the lines have two tab-separated columns, one of which looks like labels.

    Labels are numbers, or a few words that repeat. Such a file does not hold pairs of texts.
    """
    rows = [line.strip().split("\t") for line in preview if line.strip()]
    if not rows or any(len(row) != 2 for row in rows):
        return False
    for cells in zip(*(rows[1:] or rows), strict=True):  # The first row may be a header.
        are_numbers = all(re.fullmatch(r"[-+]?[\d.]+", cell.strip()) for cell in cells)
        are_classes = 4 * len(set(cells)) <= len(cells) and " " not in "".join(set(cells))
        if are_numbers or are_classes:
            return True
    return False


def _preview_columns(preview: list[str]) -> dict[Any, list[str]]:
    """Split a file's first lines into table columns, so that an error can suggest one of them.

    The columns are keyed by name, or by number if the table seems to have no header.
    """
    lines = list(filter(_has_text, preview))
    widths = [sum(map(bool, _split(line))) for line in lines]
    if not lines:
        return {}
    start = widths.index(max(widths, key=widths.count))
    first, *rows = (_split(line, _separator(lines[start])) for line in lines[start:])
    if all(re.fullmatch(r"(#?[^\W\d]\S*( \S+)?)?", cell) for cell in first) and rows:
        return {name: [r[n] for r in rows if n < len(r)] for n, name in enumerate(first) if name}
    return {n + 1: [r[n] for r in (first, *rows) if n < len(r)] for n in range(len(first))}


def _advice(columns: Mapping[Any, list[str]]) -> str:
    """Return advice for an error message, suggesting the column with the most words as the text."""
    if not columns:
        return "give a file in which a column holds text"
    words = {name: len(" ".join(cells).split()) for name, cells in columns.items()}
    longest = sorted(words, key=lambda name: -words[name])[:2]
    both = json.dumps([name for name in columns if name in longest], ensure_ascii=False)
    pair = f"; a pair is written `column: {both}`" if len(longest) > 1 else ""
    return (
        f"beside `text`, write:\n  column: {json.dumps(longest[0], ensure_ascii=False)}\n"
        f"The columns are {listed(columns, 12)}{pair}. "
        "A table with no header takes numbers, from 1 for its first column"
    )
