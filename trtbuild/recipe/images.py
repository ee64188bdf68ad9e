"""The form of `data` that is a folder of images."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import model_validator

from trtbuild.recipe.fields import FilePath, Repository
from trtbuild.recipe.media import Media, lacks_a_processor
from trtbuild.recipe.pixels import ChannelOrder, Deviations, ImageSize, Layout, Means, Scale
from trtbuild.recipe.processing import Preprocess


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
        if lacks_a_processor(folder) or self.model_fields_set - {"images", "args"}:
            return self
        return self.model_copy(update={"processor": checkpoint, "args": args | self.args})
