"""Defines the image field types and limits that `preprocess` and `data.images` share."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trtbuild.recipe.schema.fields import AnyCase, Many

FRAME = ("frame_height", "frame_width")
"""The dimension names of an image input that the plan resizes itself."""
GREY = 114
"""The pixel value of a letterbox's border, which YOLO models are trained with."""
LONGEST_SIDE = 1 << 14
MOST_PIXELS = 1 << 27
"""The most pixels in an image, before or after resizing. This is four frames of 8K video."""


def _parse_fraction(value: Any) -> Any:
    """Convert a fraction such as `1/255` to a float."""
    parts = re.fullmatch(r"\s*(\d+\.?\d*)\s*/\s*([1-9]\d*\.?\d*)\s*", str(value))
    return float(parts[1]) / float(parts[2]) if parts else value


Side = Annotated[int, Field(gt=0, le=LONGEST_SIDE)]
ImageSize = Annotated[tuple[Side, ...], Many, Field(min_length=1, max_length=2)]
Scale = Annotated[float, Field(gt=0), BeforeValidator(_parse_fraction)]
Means = Annotated[tuple[float, ...], Many, Field(min_length=1)]
Deviations = Annotated[tuple[Annotated[float, Field(gt=0)], ...], Many, Field(min_length=1)]
Filter = Annotated[Literal["bilinear", "bicubic"], AnyCase]
ChannelOrder = Annotated[Literal["rgb", "bgr"], AnyCase]
Layout = Annotated[Literal["nchw", "nhwc"], AnyCase]


def layout_of(shape: tuple[Any, ...]) -> str:
    """Guess an image tensor's layout from which axis has 1 or 3 channels."""
    return "nhwc" if shape[-1] in (1, 3) and shape[-3] not in (1, 3) else "nchw"
