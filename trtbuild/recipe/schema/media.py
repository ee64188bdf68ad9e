"""Defines `data` for text and audio files, and the base class that they share with images."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StrictInt, field_validator

from trtbuild.recipe.schema.fields import FilePath, Many, Repository, Section


class Media(Section):
    """The base class for a `data` section that names image, text or audio files, not arrays."""

    args: dict[str, Any] = Field(default_factory=dict)
    """Arguments to the tokenizer's or the processor's `from_pretrained`."""

    @property
    @abstractmethod
    def path(self) -> Path: ...

    @abstractmethod
    def with_processor_of(self, checkpoint: str, args: dict[str, Any]) -> Media:
        """Return a copy that defaults to the checkpoint's tokenizer or processor."""

    def __str__(self) -> str:
        return str(self.path)


class Text(Media):
    text: FilePath
    """A text file with one sample per line, a CSV, TSV or JSON Lines file, or a folder of them."""
    column: Annotated[tuple[StrictInt | str, ...], Many] = ()
    """The text column, or two columns for text pairs. Use numbers if there is no header."""
    tokenizer: Repository | None = None
    """A hub name, a folder or a tokenizer.json file. By default the hub model's tokenizer."""

    @field_validator("column")
    @classmethod
    def _is_a_text_or_a_pair(cls, columns: tuple[int | str, ...]) -> tuple[int | str, ...]:
        numbers = [each for each in columns if isinstance(each, int)]
        if len(columns) > 2:
            raise ValueError(
                f"text data takes one column, or two for a pair, but {len(columns)} are listed"
            )
        if numbers and len(numbers) < len(columns):
            raise ValueError(
                f"{list(columns)} mixes a name and a number; the columns must be either all "
                "column names, or all numbers"
            )
        if numbers and min(numbers) < 1:
            raise ValueError(
                f"there is no column {min(numbers)}; columns have numbers that count from 1"
            )
        if not all(str(each).strip() for each in columns):
            raise ValueError(
                "a column has an empty name; write the column's name from the file's header"
            )
        return columns

    @property
    def path(self) -> Path:
        return self.text

    def with_processor_of(self, checkpoint: str, args: dict[str, Any]) -> Text:
        defaults = {"tokenizer": checkpoint, "args": args | self.args}
        return self if self.tokenizer else self.model_copy(update=defaults)


class Audio(Media):
    audio: FilePath
    """An audio file, or a folder of them with its subfolders."""
    processor: Repository | None = None
    """The hub name or folder of a feature extractor. By default the hub model's extractor."""
    sampling_rate: int | None = Field(None, ge=1000, le=384_000)
    """The sampling rate in Hz, for a model that takes a raw waveform and has no processor."""

    @property
    def path(self) -> Path:
        return self.audio

    def with_processor_of(self, checkpoint: str, args: dict[str, Any]) -> Audio:
        folder = Path(checkpoint, args.get("subfolder", ""))
        if self.processor or (self.sampling_rate and lacks_a_processor(folder)):
            return self
        return self.model_copy(update={"processor": checkpoint, "args": args | self.args})


def lacks_a_processor(checkpoint: Path) -> bool:
    """Return whether a local checkpoint has no processor config. A hub name gives False."""
    return checkpoint.is_absolute() and not any(checkpoint.glob("*processor_config.json"))
