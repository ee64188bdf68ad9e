"""Resizes, crops or letterboxes an image on the CPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from trtbuild.data import Array
from trtbuild.recipe.schema.pixels import GREY

_ROUNDING = 2.01
"""Two correct 8-bit resizes may differ by this many levels, since each of two passes rounds."""


class Placement(NamedTuple):
    """Describes a resize and a crop or border along one image axis.

    `frame` is the original length, and `resized` is the length after resizing. Each field is a
    number or, when the resize is being built into an ONNX graph, a tensor.
    """

    frame: Any
    resized: Any
    offset: Any
    """Where the resized image starts in the result. It is negative for a crop."""


@dataclass(frozen=True)
class Sizing:
    """Describes and applies the resize, crop or letterbox that gives an image the model's size."""

    resize: tuple[int, ...] = ()
    """The shorter side, or the height and width."""
    crop: tuple[int, ...] = ()
    letterbox: tuple[int, ...] = ()
    filter: str = "bilinear"
    """The name of one of Pillow's filters. Without antialiasing it is always bilinear."""
    antialias: bool = True
    fill: float = GREY
    crops_to_even: bool = False
    """How a centre crop's offset is rounded when it falls between two pixels: to the even one if
    True, as in torchvision, and down if False, as in transformers."""

    @property
    def size(self) -> tuple[int, int]:
        """Return the output height and width.

        The result is meaningless if `resize` gives only the shorter side and there is no crop.
        """
        sides = self.letterbox or self.crop or self.resize
        return sides[0], sides[-1]

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """Return an image's size after resizing, and before any crop or border."""
        if self.letterbox:
            ratio = min(Fraction(self.size[0], height), Fraction(self.size[1], width))
            return max(1, round(height * ratio)), max(1, round(width * ratio))
        if len(self.resize) == 1:
            shorter = min(height, width)
            return height * self.resize[0] // shorter, width * self.resize[0] // shorter
        return (self.resize[0], self.resize[1]) if self.resize else (height, width)

    def placements(self, height: int, width: int) -> list[Placement]:
        resized = self.resized(height, width)
        wanted = self.size if self.crop or self.letterbox else resized
        return [
            Placement(original, new, self._offset(side - new))
            for original, new, side in zip((height, width), resized, wanted, strict=True)
        ]

    def __call__(self, pixels: Array) -> Array:
        """Resize, crop or letterbox an image of [height, width, channels].

        With antialiasing, uint8 stays uint8 and is rounded as Pillow rounds it. Otherwise the
        result is float32.
        """
        places = self.placements(*pixels.shape[:2])
        size = self.size if self.crop or self.letterbox else [each.resized for each in places]
        if self.antialias:
            pixels = _resized_by_pillow(pixels, places[0].resized, places[1].resized, self.filter)
        for axis, place in enumerate(places):
            positions = np.arange(size[axis]) - place.offset
            if self.antialias:
                pixels = pixels.take(positions, axis, mode="clip")
            else:
                pixels = _bilinear(pixels, axis, place, positions)
            pixels.swapaxes(0, axis)[(positions < 0) | (positions >= place.resized)] = self.fill
        return pixels

    def matches(self, pixels: Array, actual: Array, expected: Array) -> Array:
        """Return a mask of where two resized 8-bit versions of `pixels` agree, up to rounding.

        It allows for two differences between libraries. Pillow and torchvision round values near
        x.5 differently. Pillow 13 also resizes the height of a tall image first, which changes
        where values beyond 0 to 255 are clipped.
        """
        apart = np.abs(actual.astype(np.float32) - expected)
        if apart.max() > _ROUNDING:
            sizes = self.resize[::-1], self.crop[::-1], self.letterbox[::-1]
            turned = replace(self, resize=sizes[0], crop=sizes[1], letterbox=sizes[2])
            height_first = turned(pixels.swapaxes(0, 1)).swapaxes(0, 1)
            apart = np.minimum(apart, np.abs(height_first.astype(np.float32) - expected))
            # Resizing in the other order excuses `actual` only where `actual` is correct.
            apart[np.abs(actual.astype(np.float32) - self(pixels)) > _ROUNDING] = np.inf
        return np.asarray(apart <= _ROUNDING)

    def _offset(self, room: int) -> int:
        return round(room / 2) if room < 0 and self.crops_to_even else int(room / 2)


def _resized_by_pillow(pixels: Array, height: int, width: int, name: str) -> Array:
    pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
    resample, planes = Image.Resampling[name.upper()], []
    for plane in map(Image.fromarray, np.moveaxis(pixels, 2, 0)):
        # Resize the width first, as torchvision does. Pillow's order depends on its release.
        narrowed = plane.resize((width, plane.height), resample)
        planes.append(np.asarray(narrowed.resize((width, height), resample)))
    return np.dstack(planes)


def _bilinear(pixels: Array, axis: int, place: Placement, positions: Array) -> Array:
    """Resize one axis bilinearly with no antialiasing, as OpenCV does.

    `positions` lists the pixels of the resized axis to compute.
    """
    source = ((positions + 0.5) * place.frame / place.resized - 0.5).clip(0, place.frame - 1)
    below = source.astype(int)
    low, high = (pixels.take(at, axis, mode="clip").astype(np.float32) for at in (below, below + 1))
    weight = (source - below).astype(np.float32).reshape([-1] + [1] * (2 - axis))
    return np.asarray(low + (high - low) * weight)
