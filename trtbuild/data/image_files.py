"""Recognises and decodes image files."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from trtbuild.data import Array
from trtbuild.errors import Key, RecipeError, first_line, fix_for_unreadable

_NEEDS_A_PLUGIN = frozenset(
    ".heic .heif .hif .jxl .exr .hdr .dcm .arw .cr2 .cr3 .dng .nef .orf .raf .rw2".split()
)
"""Suffixes of images that Pillow cannot decode. Such files cause an error and are not skipped."""
_WHITE_IS_ZERO = 0


@cache
def suffixes() -> frozenset[str]:
    """Return the suffixes of the image formats that Pillow decodes."""
    extensions = Image.registered_extensions()
    return frozenset(suffix for suffix, name in extensions.items() if _is_decoded(name))


def decode(file: Path, channels: int, key: Key) -> tuple[Array, int | None]:
    """Read an image file, and return its [height, width, channels] pixels and its white level.

    EXIF rotation is applied. 8-bit images give uint8, and all others float32. The white level is
    the largest possible pixel value, such as 255 or 65535, or None for an image of floats.
    """
    try:
        with Image.open(file) as stored:
            tags = getattr(stored, "tag_v2", {})
            image = ImageOps.exif_transpose(stored)
        if not image.mode.startswith(("I", "F")):
            return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB"))), 255
        values, white = np.asarray(image).astype(np.float32), None  # `convert` would clip.
        if image.mode != "F":
            white = (1 << min(16, tags.get(TiffImagePlugin.BITSPERSAMPLE, [16])[0])) - 1
        if not np.isfinite(values).all():
            raise ValueError("the image has values that are not finite floats; save it as .npy")
        if white and (values.min() < 0 or values.max() > white):
            raise ValueError(f"the image has integers outside 0 to {white}; save it as .npy")
        if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
            if white is None:
                raise ValueError(
                    "the image has floats in which zero is white, which is not supported; save "
                    "it as .npy"
                )
            values = white - values  # Pillow inverts only images of 8 bits or fewer.
        return np.dstack([values] * channels), white
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        fix = "convert it to PNG or JPEG, or take it out of the samples"
        raise RecipeError(
            f"{file} cannot be read as an image: {first_line(error)}",
            fix=fix_for_unreadable(file) or fix,
            key=key,
        ) from error


def _is_decoded(name: str) -> bool:
    """Return whether Pillow can read the image format `name`.

    Some registered formats, such as PDF, are write-only.
    """
    if name not in Image.OPEN:
        return Image.MIME.get(name, "").startswith("image/")  # MPO opens as JPEG
    opener = Image.OPEN[name][0]
    is_stub = isinstance(opener, type) and issubclass(opener, ImageFile.StubImageFile)
    return not is_stub and not Image.MIME.get(name, "").startswith("video/")


def is_an_image(file: Path) -> bool:
    """Return whether the file looks like an image, even if it turns out not to be decodable."""
    suffix = file.suffix.lower()
    if suffix and not suffix[1:].isdecimal():
        return suffix in suffixes() | _NEEDS_A_PLUGIN
    try:  # A download or a numbered frame may have no suffix, so look at the content.
        with Image.open(file):
            return True
    except UnidentifiedImageError:
        return False
    except (OSError, ValueError, Image.DecompressionBombError):
        return True  # `decode` will report the damaged file.
