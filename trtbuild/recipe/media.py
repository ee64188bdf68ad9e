"""The forms of `data` that are not arrays yet: their base class, text and audio."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import Any

from pydantic import Field

from trtbuild.recipe.fields import FilePath, Repository, Section


class Media(Section):
    args: dict[str, Any] = Field(default_factory=dict)
    """Arguments to the tokenizer's or the processor's `from_pretrained`."""

    @property
    @abstractmethod
    def path(self) -> Path: ...

    @abstractmethod
    def with_processor_of(self, checkpoint: str, args: dict[str, Any]) -> Media:
        """With the model's own tokenizer or processor, unless the recipe has chosen otherwise."""

    def __str__(self) -> str:
        return str(self.path)


class Text(Media):
    text: FilePath
    """A file with a sample on each line, or a folder of such files. A tab parts a pair."""
    tokenizer: Repository | None = None
    """A hub name, a folder or a tokenizer.json file. By default a hub model's own."""

    @property
    def path(self) -> Path:
        return self.text

    def with_processor_of(self, checkpoint: str, args: dict[str, Any]) -> Text:
        own = {"tokenizer": checkpoint, "args": args | self.args}
        return self if self.tokenizer else self.model_copy(update=own)


class Audio(Media):
    audio: FilePath
    """A sound file, or a folder of them with its subfolders."""
    processor: Repository | None = None
    """The hub name or folder of a feature extractor. By default a hub model's own."""
    sampling_rate: int | None = Field(None, ge=1000, le=384_000)
    """In Hz, for a model that takes the bare waveform and has no processor."""

    @property
    def path(self) -> Path:
        return self.audio

    def with_processor_of(self, checkpoint: str, args: dict[str, Any]) -> Audio:
        folder = Path(checkpoint, args.get("subfolder", ""))
        if self.processor or (self.sampling_rate and lacks_a_processor(folder)):
            return self
        return self.model_copy(update={"processor": checkpoint, "args": args | self.args})


def lacks_a_processor(checkpoint: Path) -> bool:
    """Only a folder can tell without a download."""
    return checkpoint.is_absolute() and not any(checkpoint.glob("*processor_config.json"))
