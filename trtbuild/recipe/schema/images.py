"""Defines the `data: {images: DIR}` section, which reads samples from a folder of images."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from pydantic import model_validator

from trtbuild.recipe.schema.fields import FilePath, Repository
from trtbuild.recipe.schema.media import Media, lacks_a_processor
from trtbuild.recipe.schema.pixels import ChannelOrder, Deviations, ImageSize, Layout, Means, Scale
from trtbuild.recipe.schema.processing import Preprocess


class Images(Media):
    images: FilePath
    """A folder of images, with its subfolders."""
    processor: Repository | None = None
    """The hub name or folder of an image processor, or `timm:NAME`. A hub model's processor is the
    default, unless the recipe sets both `mean` and `std`, or a `scale` other than 1/255."""
    resize: ImageSize | None = None
    """The shorter side, or [height, width]. By default the input's size, where that is fixed."""
    crop: ImageSize | None = None
    """The side, or [height, width], of a crop from the centre."""
    letterbox: ImageSize | None = None
    """The side, or [height, width], of a grey box that the image is fitted into."""
    scale: Scale | None = None
    """Multiplies the pixels, which run from 0 to 255. By default 1/255, or 1 for an integer input
    or an image of floats."""
    mean: Means = (0.0,)
    """Subtracted after `scale`: one number, or one for each channel in `channel_order`."""
    std: Deviations = (1.0,)
    """The pixels are divided by this after `mean` is subtracted."""
    channel_order: ChannelOrder = "rgb"
    """The order of the color channels. An input with one channel gets grayscale images."""
    layout: Layout | None = None
    """The order of the input's axes. By default it is inferred from the input's shape."""

    antialias: bool | None = None
    """`false` resizes as OpenCV does. By default resizing follows the processor, or else Pillow."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Images:
        if self.processor and self._replaces_normalization:
            raise ValueError(
                "`processor` normalizes the pixels itself, so it conflicts with `scale`, `mean` "
                "and `std`; remove either `processor` or those keys"
            )
        if self.letterbox and (self.resize or self.crop):
            raise ValueError("`letterbox` sets the size by itself; remove `resize` and `crop`")
        return self

    @property
    def path(self) -> Path:
        return self.images

    @property
    def stated_values(self) -> dict[str, Any]:
        """The `mean`, `std` and `channel_order`, if the recipe changes them from their defaults.

        These override the values of an image processor.
        """
        values = {name: getattr(self, name) for name in ("mean", "std", "channel_order")}
        return {name: v for name, v in values.items() if v != Images.model_fields[name].default}

    @property
    def _replaces_normalization(self) -> bool:
        is_usual_scale = self.scale is None or math.isclose(self.scale, 1 / 255, rel_tol=1e-3)
        return not is_usual_scale or {"mean", "std"} <= self.stated_values.keys()

    def as_sent_to(self, preprocess: Preprocess) -> Images:
        """Return a copy that loads images as raw pixels, for a plan that normalizes them itself."""
        # With `scale: 1` and a small `std`, as 0.229 is, the caller sends floats from 0 to 1.
        is_unit = not preprocess.takes_0_to_255 and max(preprocess.std or [0]) < 1
        scale = 1 / 255 if is_unit else 1.0
        is_normalized = self.stated_values.keys() & {"mean", "std"}
        if self.processor or self.scale not in (None, 1, scale) or is_normalized:
            raise ValueError(
                "`preprocess` already normalizes the pixels inside the plan, so remove "
                "`processor`, `scale`, `mean` and `std` from this section"
            )
        return self.model_copy(update={"scale": scale, "channel_order": preprocess.channel_order})

    def with_processor_of(self, checkpoint: str, args: dict[str, Any]) -> Images:
        """Return a copy that preprocesses images with the checkpoint's image processor.

        Nothing changes if the recipe names a processor or sets its own normalization, or if the
        checkpoint has no processor.
        """
        written = self.model_fields_set & {"mean", "std"}
        if self.processor or self._replaces_normalization or len(written) == 2:
            return self
        if lacks_a_processor(Path(checkpoint, args.get("subfolder", ""))):
            return self
        if written - self.stated_values.keys():
            raise ValueError("to replace the processor's values, state both `mean` and `std`")
        return self.model_copy(update={"processor": checkpoint, "args": args | self.args})
