"""Turns a folder of images into samples, one image each."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from trtbuild.data import Array, Arrays, files, image_files, image_transforms
from trtbuild.data.feed import Feed, Labelled
from trtbuild.data.image_transforms import PIXELS
from trtbuild.data.sizing import Sizing
from trtbuild.errors import RecipeError
from trtbuild.recipe.schema.images import Images
from trtbuild.recipe.schema.pixels import FRAME, GREY, MOST_PIXELS, layout_of
from trtbuild.records.graph import TensorSpec

_MOST_ASPECT_RATIO = 200
"""The largest aspect ratio given to a processor, since resizing a thin image can exhaust memory."""


def read(source: Images, feed: Feed) -> Labelled:
    spec, key = feed.main("images", ranks=(3, 4)), feed.key
    found = files.of("images", source.images, (*key, "images"))
    prepare = _Preparation(source, spec, feed)
    for file in found:
        yield str(file), feed.completed(spec, prepare(file))


class _Preparation:
    """Decodes, resizes and normalizes image files for one input of a model."""

    def __init__(self, source: Images, spec: TensorSpec, feed: Feed) -> None:
        self.source, self.spec, self.feed, self.key = source, spec, feed, (key := feed.key)
        if spec.dtype == "bool":
            raise RecipeError(
                f"images need a float or integer input, but the model takes {spec}",
                fix="write a Python generator of samples, and set `data: file.py:function`",
                key=key,
            )
        first, middle, last = spec.shape[-3:]
        self.layout = source.layout or layout_of(spec.shape)
        channels, *sides = (first, middle, last) if self.layout == "nchw" else (last, first, middle)
        if not isinstance(channels, int) or channels not in (1, 3):
            raise RecipeError(
                f"the input {spec} has {channels} channels in the {self.layout} layout, but images "
                "have 1 or 3",
                key=(*key, "layout"),
            )
        for name, values in (("mean", source.mean), ("std", source.std)):
            if len(values) not in (1, channels):
                raise RecipeError(
                    f"`{name}` has {len(values)} numbers for {channels} channel(s); write one "
                    "number, or one for each channel",
                    key=(*key, name),
                )
        self.channels, self.takes_frames = channels, tuple(sides) == FRAME
        fixed = tuple(side for side in sides if isinstance(side, int))
        self.fixed = fixed if len(fixed) == 2 else ()
        self.transform = None
        if source.processor:
            if "float" not in spec.dtype:
                raise RecipeError(
                    f"the image processor outputs floats, but the model takes {spec}",
                    fix="write `scale: 1` for raw pixel values",
                    key=(*key, "processor"),
                )
            where = (*key, "processor")
            self.transform = image_transforms.load(source.processor, source.args, channels, where)

    def __call__(self, file: Path) -> Arrays:
        pixels, white = image_files.decode(file, self.channels, self.key)
        prepare = self._processed if self.transform else self._normalized
        arrays = prepare(pixels, white, file)
        values = arrays.pop(PIXELS)
        values = np.moveaxis(values, 0, -1) if self.layout == "nhwc" else values
        return arrays | {self.spec.name: values}

    def _processed(self, pixels: Array, white: int | None, file: Path) -> Arrays:
        """Preprocess an image with the Hugging Face or timm processor.

        The processor also resizes the image, unless the recipe sets its own resizing or the model's
        input has a different fixed size.
        """
        source, transform = self.source, self.transform
        assert transform
        if pixels.dtype != np.uint8:
            pixels = _as_bytes(pixels * (255 / (white or 1)))
        made = None
        if not (source.resize or source.crop or source.letterbox or source.antialias is False):
            if max(pixels.shape[:2]) > _MOST_ASPECT_RATIO * min(pixels.shape[:2]):
                raise RecipeError(
                    f"{file} is {pixels.shape[0]} x {pixels.shape[1]}, which is too thin for an "
                    f"image processor: one side may be at most {_MOST_ASPECT_RATIO} times "
                    "the other",
                    fix="take it out of the samples",
                    key=self.key,
                )
            made = transform(pixels)
        if made is None or (self.fixed and made[PIXELS].shape[-2:] != self.fixed):
            sized = self._sized(pixels, 255, file, transform.filter)
            made = transform(_as_bytes(sized), resizes=False)
        if stated := source.stated_values:
            normalization = transform.normalization
            values = replace(normalization, **stated)(
                normalization.undo(np.moveaxis(made[PIXELS], 0, -1))
            )
            made[PIXELS] = np.moveaxis(values, -1, 0)
        return made

    def _normalized(self, pixels: Array, white: int | None, file: Path) -> Arrays:
        source, dtype = self.source, self.spec.dtype
        is_float = "float" in dtype
        pixels = self._sized(pixels, white or 1, file)
        pixels = pixels[..., ::-1] if source.channel_order == "bgr" else pixels
        if white is None or (not is_float and white <= np.iinfo(dtype).max):
            scale = source.scale or 1
        else:
            scale = (source.scale or (1 / 255 if is_float else 1)) * (255 / white)
        values = (pixels * scale - source.mean) / source.std
        if not is_float:
            values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return {PIXELS: np.moveaxis(values, -1, 0)}

    def _sized(self, pixels: Array, white: int, file: Path, filter: str = "bilinear") -> Array:
        source, (height, width) = self.source, pixels.shape[:2]
        crop, letterbox = source.crop or (), source.letterbox or ()
        resize = source.resize or (() if crop or letterbox else self.fixed)
        if self.takes_frames and not (resize or letterbox):
            resize = self._frame_for(height, width)
        antialias = source.antialias is not False
        sizing = Sizing(resize, crop, letterbox, filter, antialias, fill=GREY * white / 255)
        resized = sizing.resized(height, width)
        if resize and resized[0] * resized[1] > MOST_PIXELS:
            raise RecipeError(
                f"{file} is {height} x {width}, so `resize` makes it {resized[0]} x {resized[1]}, "
                f"but the limit is {MOST_PIXELS:,} pixels",
                fix="take it out of the samples, or lower `resize`",
                key=(*self.key, "resize"),
            )
        if crop and (resized[0] < crop[0] or resized[1] < crop[-1]):
            raise RecipeError(
                f"{file} is {resized[0]} x {resized[1]}, which is smaller than the crop of "
                f"{crop[0]} x {crop[-1]}",
                fix=f"write `resize: {max(crop)}` or more",
                key=(*self.key, "crop"),
            )
        return sizing(pixels)

    def _frame_for(self, height: int, width: int) -> tuple[int, ...]:
        """Return the height and width at which to send an image to a plan that resizes images.

        This is the image's own size if a profile allows it, and otherwise the nearest allowed size.
        """
        sides, feed = dict(zip(FRAME, (height, width), strict=True)), self.feed
        factor = min(1, *((feed.longest(name) or side) / side for name, side in sides.items()))
        return tuple(feed.room_for(name, round(side * factor)) for name, side in sides.items())


def _as_bytes(pixels: Array) -> Array:
    return np.asarray(pixels.round().clip(0, 255), np.uint8)
