"""Tokenizes texts into samples."""

from __future__ import annotations

import re

import numpy as np

from trtbuild.data import processors, text_files
from trtbuild.data.feed import Feed, Labelled, is_batch
from trtbuild.errors import RecipeError
from trtbuild.recipe.schema.media import Text
from trtbuild.records.graph import TensorSpec
from trtbuild.tracking import usercode


def read(source: Text, feed: Feed) -> Labelled:
    """Yield each tokenized text, truncated or padded to a length that the plan accepts."""
    spec, tokenizer = _token_input(feed), processors.for_text(source, feed.key)
    is_sequence_first = len(spec.shape) == 2 and is_batch(spec.shape[1])
    axis = 0 if is_sequence_first else len(spec.shape) - 1
    longest = feed.longest(spec.shape[axis]) or text_files.LONGEST_LINE
    longest = min(longest, tokenizer.model_max_length)
    pad_id = tokenizer.pad_token_id or (0 if tokenizer.pad_token else tokenizer.eos_token_id or 0)
    segments = [each for each in feed.inputs if _holds_segments(each) and each != spec]
    for label, texts in text_files.samples(source, feed.key):
        with usercode.blaming_user(f"tokenizing {label}", feed.key):
            made = tokenizer(
                *texts, truncation=True, max_length=longest, return_token_type_ids=True
            )
        ids, types = made["input_ids"][:longest], made["token_type_ids"][:longest]
        if not ids:
            continue
        room = feed.room_for(spec.shape[axis], len(ids)) - len(ids)
        padding = (room, 0) if tokenizer.padding_side == "left" else (0, room)
        sequences = {each.name: np.pad(types, padding) for each in segments}
        sequences[spec.name] = np.pad(ids, padding, constant_values=pad_id)
        _require_known_ids(int(sequences[spec.name].max()), spec, label, feed)
        visible = np.pad(np.ones(len(ids), bool), padding)
        yield label, feed.completed(spec, sequences, visible, axis)


def _token_input(feed: Feed) -> TensorSpec:
    """Return the input for token ids: `input_ids`, or else the one with the largest vocabulary."""
    return min(
        feed.candidates("text", ranks=(1, 2)),
        key=lambda spec: (
            spec.name != "input_ids",
            _holds_segments(spec),
            -(_vocabulary_size(spec) or 0),
        ),
    )


def _holds_segments(spec: TensorSpec) -> bool:
    return re.search("(?i)type|segment", spec.name) is not None


def _vocabulary_size(spec: TensorSpec) -> int | None:
    """Return the size of the embedding table that the input indexes, if that is known."""
    return spec.of if spec.kind == "indices" and isinstance(spec.of, int) else None


def _require_known_ids(highest: int, spec: TensorSpec, label: str, feed: Feed) -> None:
    count = _vocabulary_size(spec) or int(np.iinfo(spec.dtype).max) + 1
    if highest >= count:
        raise RecipeError(
            f"{label} gives the token id {highest}, but `{spec.name}` takes only ids below {count}",
            fix="name the tokenizer that this model was trained with",
            key=(*feed.key, "tokenizer"),
        )
