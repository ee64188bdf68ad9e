"""Lines of text as samples."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trtbuild.data import files, processors
from trtbuild.data.feed import Feed, Labelled
from trtbuild.errors import Key, RecipeError, first_line, fix_for_unreadable
from trtbuild.recipe import usercode
from trtbuild.recipe.media import Text

_LONGEST_LINE = 1 << 20  # characters
_TABLES = (".csv", ".json", ".jsonl", ".parquet", ".xlsx")
_FORM = "write one sample a line, with a tab between the two texts of a pair"


def read(source: Text, feed: Feed) -> Labelled:
    """Each line is cut to the longest size that the plan takes, and padded to the nearest."""
    spec, found = feed.main("text", ranks=(1, 2)), lines(source, feed.key)
    tokenizer = processors.for_text(source, feed.key)
    longest = min(feed.longest(spec.shape[-1]) or _LONGEST_LINE, tokenizer.model_max_length)
    filler = tokenizer.pad_token_id or (0 if tokenizer.pad_token else tokenizer.eos_token_id or 0)
    segments = [s.name for s in feed.inputs if re.search("(?i)type|segment", s.name) and s != spec]
    for label, texts in found:
        with usercode.blaming_user(f"tokenizing {label}", feed.key):
            made = tokenizer(
                *texts, truncation=True, max_length=longest, return_token_type_ids=True
            )
        ids, types = made["input_ids"][:longest], made["token_type_ids"][:longest]
        if not ids:
            continue
        room = feed.room_for(spec.shape[-1], len(ids)) - len(ids)
        padding = (room, 0) if tokenizer.padding_side == "left" else (0, room)
        arrays = dict.fromkeys(segments, np.pad(types, padding))
        arrays["attention_mask"] = visible = np.pad(np.ones(len(ids), bool), padding)
        arrays[spec.name] = np.pad(ids, padding, constant_values=filler)
        yield label, feed.completed(spec, arrays, visible)


def lines(source: Text, key: Key) -> Iterator[tuple[str, list[str]]]:
    """The text or the pair on each line that is not empty, with a label."""
    for file in files.of("text", source.text, (*key, "text")):
        if file.suffix.lower() in _TABLES:
            raise RecipeError(f"{file} is no plain text", fix=_FORM, key=key)
        for number, line in enumerate(_decoded(file, key), 1):
            label = f"line {number} of {file}"
            texts = [part.strip() for part in line.split("\t") if part.strip()]
            if re.search("[\0\udc80-\udcff]", line):
                raise RecipeError(f"{label} is not UTF-8", fix="save the file as UTF-8", key=key)
            if len(line) > _LONGEST_LINE:
                raise RecipeError(
                    f"{label} has more than {_LONGEST_LINE:,} characters", fix=_FORM, key=key
                )
            if len(texts) > 2:
                raise RecipeError(f"{label} has {len(texts)} columns", fix=_FORM, key=key)
            if texts:
                yield label, texts


def _decoded(file: Path, key: Key) -> Iterator[str]:
    try:
        with file.open("rb") as raw:
            head = raw.read(64)
        if head and (fix := fix_for_unreadable(file)):
            raise RecipeError(f"{file} holds no samples", fix=fix, key=key)
        with file.open(encoding=json.detect_encoding(head), errors="surrogateescape") as stream:
            yield from iter(lambda: stream.readline(_LONGEST_LINE + 1), "")
    except (OSError, UnicodeError) as error:
        raise RecipeError(f"{file} cannot be read as text: {first_line(error)}", key=key) from error
