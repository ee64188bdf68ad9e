"""A folder of pictures as samples for a model that takes one at a time."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trtbuild.data import Arrays, files, processors
from trtbuild.data.feed import Feed, Labelled
from trtbuild.errors import RecipeError, first_line, fix_for_unreadable
from trtbuild.recipe import usercode
from trtbuild.recipe.images import Images
from trtbuild.recipe.pixels import FRAME, GREY, layout_of
from trtbuild.records.graph import TensorSpec

_WHITE_16 = 65535
_MODES = {1: "L", 3: "RGB"}


def read(source: Images, feed: Feed) -> Labelled:
    spec, key = feed.main("images", ranks=(3, 4)), feed.key
    found = files.of("images", source.images, (*key, "images"))
    prepare = _Preparation(source, spec, feed)
    for file in found:
        yield str(file), feed.completed(spec, prepare(file))


class _Preparation:
    def __init__(self, source: Images, spec: TensorSpec, feed: Feed) -> None:
        self.source, self.dtype, self.key = source, spec.dtype, (key := feed.key)
        first, middle, last = spec.shape[-3:]
        self.layout = source.layout or layout_of(spec.shape)
        channels, *size = (first, middle, last) if self.layout == "nchw" else (last, first, middle)
        if not isinstance(channels, int) or channels not in _MODES:
            raise RecipeError(
                f"read as {self.layout}, {spec} has {channels} channels; pictures have 1 or 3",
                key=(*key, "layout"),
            )
        self.mode = _MODES[channels]
        for name, values in (("mean", source.mean), ("std", source.std)):
            if len(values) not in (1, channels):
                raise RecipeError(
                    f"`{name}` has {len(values)} numbers for {channels} channel(s)",
                    key=(*key, name),
                )
        fixed = tuple(side for side in size if isinstance(side, int))
        self.resize = source.resize or (fixed if len(fixed) == 2 and not source.crop else ())
        self.frames = feed if tuple(size) == FRAME else None
        self.name, self.processor = spec.name, processors.for_images(source, key)
        if self.processor and "float" not in spec.dtype:
            raise RecipeError(
                f"a processor makes floats, and the model takes {spec}",
                fix="write `scale: 1` for the bare pixels",
                key=(*key, "processor"),
            )

    def __call__(self, file: Path) -> Arrays:
        picture, white = self._load(file)
        prepare = self._processed if self.processor else self._normalized
        return prepare(picture, white, file)

    def _processed(self, picture: Image.Image, white: int | None, file: Path) -> Arrays:
        """The processor resizes too, unless the recipe or the input's fixed size says otherwise."""
        if picture.mode == "F":
            levels = np.asarray(picture) * (255 / (white or 1))
            picture = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
        picture, source = picture.convert(self.mode), self.source
        with usercode.blaming_user(f"processing {file}", self.key):
            made = self.processor(images=picture, return_tensors="np")
            is_amiss = self.resize and made["pixel_values"].shape[-2:] != self.resize
            if source.resize or source.crop or source.letterbox or is_amiss:
                sized = self._cropped(self._resized(picture), file)
                made = self.processor(
                    images=sized, do_resize=False, do_center_crop=False, return_tensors="np"
                )
        arrays = processors.one_sample(made)
        pixels = arrays.pop("pixel_values")
        return arrays | {self.name: np.moveaxis(pixels, 0, -1) if self.layout == "nhwc" else pixels}

    def _normalized(self, picture: Image.Image, white: int | None, file: Path) -> Arrays:
        source, is_float = self.source, "float" in self.dtype
        pixels = np.atleast_3d(np.asarray(self._cropped(self._resized(picture), file)))
        if picture.mode == "F":
            pixels = pixels.repeat(Image.getmodebands(self.mode), axis=2)
        pixels = pixels[..., ::-1] if source.channel_order == "bgr" else pixels
        if white is None or (not is_float and white <= np.iinfo(self.dtype).max):
            scale = source.scale or 1
        else:
            scale = (source.scale or (1 / 255 if is_float else 1)) * (255 / white)
        values = (pixels * scale - source.mean) / source.std
        if not is_float:
            values = values.round().clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        values = values.transpose(2, 0, 1) if self.layout == "nchw" else values
        return {self.name: values}

    def _load(self, file: Path) -> tuple[Image.Image, int | None]:
        """The picture and its value for white. One of floats has none, and is taken as it is."""
        try:
            with Image.open(file) as stored:
                picture = ImageOps.exif_transpose(stored)
                if not picture.mode.startswith(("I", "F")):
                    return picture.convert(self.mode), 255
                values, white = np.asarray(picture), None if picture.mode == "F" else _WHITE_16
                if not np.isfinite(values).all() or (
                    white and not 0 <= values.min() <= values.max() <= white
                ):
                    raise ValueError(
                        "its values are neither finite floats nor of 16 bits; save it as .npy"
                    )
                return Image.fromarray(values.astype(np.float32)), white  # `convert` would clip
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise RecipeError(
                f"{file} cannot be read as a picture: {first_line(error)}",
                fix=fix_for_unreadable(file),
                key=self.key,
            ) from error

    def _resized(self, picture: Image.Image) -> Image.Image:
        if sides := self.source.letterbox:
            return _letterboxed(picture, (sides[-1], sides[0]))
        if not self.resize:
            return _as_a_frame(picture, self.frames) if self.frames else picture
        if len(self.resize) == 2:
            height, width = self.resize
        else:
            width, height = (side * self.resize[0] // min(picture.size) for side in picture.size)
        return picture.resize((width, height), Image.Resampling.BILINEAR)

    def _cropped(self, picture: Image.Image, file: Path) -> Image.Image:
        if not self.source.crop:
            return picture
        height, width = self.source.crop[0], self.source.crop[-1]
        top, left = (picture.height - height) // 2, (picture.width - width) // 2
        if min(top, left) < 0:
            raise RecipeError(
                f"{file} is {picture.height} x {picture.width}, which is smaller than the crop",
                fix=f"write `resize: {max(height, width)}` or more",
                key=(*self.key, "crop"),
            )
        return picture.crop((left, top, left + width, top + height))


def _letterboxed(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    fitted = ImageOps.contain(picture, size, Image.Resampling.BILINEAR)
    grey = GREY * _WHITE_16 / 255 if picture.mode == "F" else (GREY,) * len(picture.getbands())
    box = Image.new(picture.mode, size, grey)
    box.paste(fitted, ((box.width - fitted.width) // 2, (box.height - fitted.height) // 2))
    return box


def _as_a_frame(picture: Image.Image, feed: Feed) -> Image.Image:
    """A picture that no profile holds is scaled until one does."""
    sides = dict(zip(FRAME, (picture.height, picture.width), strict=True))
    factor = min(1, *((feed.longest(name) or side) / side for name, side in sides.items()))
    height, width = (feed.room_for(name, round(side * factor)) for name, side in sides.items())
    return picture.resize((width, height), Image.Resampling.BILINEAR)
