"""A folder of pictures as samples for a model with one input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trtbuild.data import Array, Arrays
from trtbuild.errors import Key, RecipeError, first_line, fix_for_unreadable, listed
from trtbuild.recipe.accuracy import Images
from trtbuild.records.graph import TensorSpec

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_WHITE_16 = 65535
_MODES = {1: "L", 3: "RGB"}


def read(source: Images, inputs: Sequence[TensorSpec], key: Key) -> Iterator[tuple[str, Arrays]]:
    if len(inputs) != 1 or len(inputs[0].shape) not in (3, 4):
        raise RecipeError(
            f"`images` can feed one input of 3 or 4 dimensions, and the model has {listed(inputs)}",
            fix="write a generator, and name it as `file.py:function`",
            key=key,
        )
    if not source.images.is_dir():
        raise RecipeError(f"there is no folder {source.images}", key=(*key, "images"))
    prepare = _Preparation(source, inputs[0], key)
    for file in sorted(source.images.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(source.images).parts)
        if file.suffix.lower() in SUFFIXES and not is_hidden and file.is_file():
            yield str(file), {inputs[0].name: prepare(file)}


class _Preparation:
    def __init__(self, source: Images, spec: TensorSpec, key: Key) -> None:
        self.source, self.dtype, self.key = source, spec.dtype, key
        first, middle, last = spec.shape[-3:]
        guess = "nhwc" if last in _MODES and first not in _MODES else "nchw"
        self.layout = source.layout or guess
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

    def __call__(self, file: Path) -> Array:
        source, is_float = self.source, "float" in self.dtype
        picture, white = self._load(file)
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
        return np.ascontiguousarray(values, self.dtype)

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
        if not self.resize:
            return picture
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
