"""The forms of `data` that are not arrays yet: pictures, text and sound."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from trtbuild.errors import suggest
from trtbuild.recipe.fields import FilePath, Repository, Section
from trtbuild.recipe.pixels import ChannelOrder, Deviations, ImageSize, Layout, Means, Scale
from trtbuild.recipe.processing import Preprocess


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


class Images(Media):
    images: FilePath
    """A folder of pictures, with its subfolders."""
    processor: Repository | None = None
    """The hub name or folder of an image processor. By default a hub model's own, unless another
    key says how to prepare the pictures."""
    resize: ImageSize | None = None
    """The shorter side, or [height, width]. By default the input's size, where that is fixed."""
    crop: ImageSize | None = None
    """The side, or [height, width], of a crop from the centre."""
    letterbox: ImageSize | None = None
    """The side, or [height, width], of a grey box that the picture is fitted into."""
    scale: Scale | None = None
    """Multiplies the pixels, which run from 0 to 255. By default 1/255, or 1 for an integer input
    or a picture of floats."""
    mean: Means = (0.0,)
    """Subtracted after `scale`: one number, or one for each channel in `channel_order`."""
    std: Deviations = (1.0,)
    """Divides what is left."""
    channel_order: ChannelOrder = "rgb"
    """An input with one channel gets grey."""
    layout: Layout | None = None
    """By default read from the input's shape."""

    @model_validator(mode="after")
    def _leaves_the_values_to_a_processor(self) -> Images:
        for name in ("scale", "mean", "std", "channel_order") if self.processor else ():
            if getattr(self, name) != Images.model_fields[name].default:
                raise ValueError(f"`processor` sets the values itself; remove it or `{name}`")
        if self.letterbox and (self.resize or self.crop):
            raise ValueError("`letterbox` sets the size alone; remove `resize` and `crop`")
        return self

    def as_sent_to(self, preprocess: Preprocess) -> Images:
        """The bare pixels, for a plan that prepares them itself."""
        if self.processor or self.scale not in (None, 1) or (self.mean, self.std) != ((0,), (1,)):
            raise ValueError(
                "`preprocess` prepares the pixels in the plan, so remove `processor`, `scale`, "
                "`mean` and `std` here"
            )
        return self.model_copy(update={"scale": 1.0, "channel_order": preprocess.channel_order})

    @property
    def path(self) -> Path:
        return self.images

    def with_processor_of(self, checkpoint: str, args: dict[str, Any]) -> Images:
        folder = Path(checkpoint, args.get("subfolder", ""))
        if _lacks_a_processor(folder) or self.model_fields_set - {"images", "args"}:
            return self
        return self.model_copy(update={"processor": checkpoint, "args": args | self.args})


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
        if self.processor or (self.sampling_rate and _lacks_a_processor(folder)):
            return self
        return self.model_copy(update={"processor": checkpoint, "args": args | self.args})


def _lacks_a_processor(checkpoint: Path) -> bool:
    """Only a folder can tell without a download."""
    return checkpoint.is_absolute() and not any(checkpoint.glob("*processor_config.json"))


def media(value: dict[str, Any]) -> Media:
    forms: dict[str, type[Media]] = {"images": Images, "text": Text, "audio": Audio}
    given = [name for name in forms if name in value]
    if len(given) > 1:
        raise ValueError(f"takes one kind of file, and has {' and '.join(given)}")
    if not given:
        known = {name for form in forms.values() for name in form.model_fields}
        hints = (f"; {suggest(str(key), forms)}" for key in value if key not in known)
        raise ValueError(f"needs one of `images`, `text` and `audio`{next(hints, '')}")
    return forms[given[0]].model_validate(value)
