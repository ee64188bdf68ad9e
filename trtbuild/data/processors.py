"""Loads a checkpoint's tokenizer, image processor or feature extractor."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild import logs
from trtbuild.data import Arrays
from trtbuild.errors import Key, RecipeError, first_line, require
from trtbuild.recipe.schema.media import Audio, Text
from trtbuild.tracking import file_reads

_loaded: dict[str, tuple[Any, dict[str, file_reads.Stamp]]] = {}
"""Caches each loaded processor, with the state of its files on disk. Every build stage reads the
samples again, and reloads a processor only if one of its files has changed."""


def for_text(source: Text, key: Key) -> Any:
    if not source.tokenizer:
        raise RecipeError(
            "text needs a tokenizer, and this model has none",
            fix="add `tokenizer:` with a hub name, a folder or a tokenizer.json file",
            key=key,
        )
    tokenizer = _load("AutoTokenizer", source.tokenizer, source.args, (*key, "tokenizer"))
    # transformers builds an empty tokenizer from a folder that has only a config.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise RecipeError(
            f"{source.tokenizer} holds no vocabulary",
            fix="save the tokenizer there too, or name another with `tokenizer`",
            key=(*key, "tokenizer"),
        )
    return tokenizer


def image_processor(name: str, args: dict[str, Any], key: Key) -> Any:
    """Load a transformers image processor from a Hugging Face hub name or a local folder."""
    return _load("AutoImageProcessor", name, args, key)


def for_audio(source: Audio, key: Key) -> Any:
    name = source.processor
    return name and _load("AutoFeatureExtractor", name, source.args, (*key, "processor"))


def one_sample(batch: Mapping[str, Any]) -> Arrays:
    """Return the first sample of a processor's batch, as numpy arrays."""
    return {name: np.asarray(values[0]) for name, values in batch.items()}


def _load(kind: str, name: str, args: dict[str, Any], key: Key) -> Any:
    label = repr((kind, name, args))
    processor, stamps = _loaded.get(label, (None, {}))
    if processor is None or any(file_reads.stamp(path) != stamp for path, stamp in stamps.items()):
        with file_reads.recording() as seen:
            processor = _from_pretrained(kind, name, args, key)
        files = _files_of(processor, Path(name, args.get("subfolder", "")), seen)
        _loaded[label] = processor, (stamps := {path: file_reads.stamp(path) for path in files})
    for path in stamps:
        file_reads.note(path)
    return processor


def _from_pretrained(kind: str, name: str, args: dict[str, Any], key: Key) -> Any:
    require("processors", "transformers")
    if Path(name).is_absolute() and not Path(name).exists():
        raise RecipeError(f"there is no file or folder {name}", fix="check the path", key=key)
    with logs.python_silenced():
        import transformers

        if not logs.is_verbose():
            transformers.logging.set_verbosity_error()
        try:
            if kind == "AutoTokenizer" and Path(name).is_file():
                return transformers.PreTrainedTokenizerFast(tokenizer_file=name, **args)
            # If this is unset, transformers asks on the terminal whether to run remote code.
            options = {"trust_remote_code": False} | args
            return getattr(transformers, kind).from_pretrained(name, **options)
        except Exception as error:  # The tokenizers package raises plain Exception.
            raise RecipeError(
                f"the {key[-1]} of {name} cannot be loaded: {first_line(error)}",
                fix=f"set `{key[-1]}` to a checkpoint that includes a {key[-1]}",
                key=key,
            ) from error


def _files_of(processor: Any, place: Path, seen: Mapping[str, object]) -> list[str]:
    """Return the files that a processor was loaded from.

    These include the tokenizer files, which native code opens without being tracked. They exclude
    unrelated files that the hub client opens, such as the user's token.
    """
    opened = (Path(path) for path in seen if Path(path).is_file())
    files = [
        str(file)
        for file in opened
        if file.is_relative_to(place) or any(part.startswith("models--") for part in file.parts)
    ]
    if place.is_absolute():
        names = ["", "tokenizer.json", *getattr(processor, "vocab_files_names", {}).values()]
        files += [str(place / name) for name in names]
    return files
