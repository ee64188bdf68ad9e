"""The keys that say how an image becomes a model's numbers, wherever that is done."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trtbuild.recipe.schema.fields import AnyCase, Many

FRAME = ("frame_height", "frame_width")
"""The dimensions of an input that the plan itself brings to the model's size."""
GREY = 114
"""The border of a letterbox, as YOLO models are trained with."""
LONGEST_SIDE = 1 << 14
MOST_PIXELS = 1 << 27
"""The limit for a frame, and for an image after resizing. A frame of 8K video has a quarter."""


def _may_be_a_fraction(value: Any) -> Any:
    parts = re.fullmatch(r"\s*(\d+\.?\d*)\s*/\s*([1-9]\d*\.?\d*)\s*", str(value))
    return float(parts[1]) / float(parts[2]) if parts else value


Side = Annotated[int, Field(gt=0, le=LONGEST_SIDE)]
ImageSize = Annotated[tuple[Side, ...], Many, Field(min_length=1, max_length=2)]
Scale = Annotated[float, Field(gt=0), BeforeValidator(_may_be_a_fraction)]
Means = Annotated[tuple[float, ...], Many, Field(min_length=1)]
Deviations = Annotated[tuple[Annotated[float, Field(gt=0)], ...], Many, Field(min_length=1)]
Filter = Annotated[Literal["bilinear", "bicubic"], AnyCase]
ChannelOrder = Annotated[Literal["rgb", "bgr"], AnyCase]
Layout = Annotated[Literal["nchw", "nhwc"], AnyCase]


def layout_of(shape: tuple[Any, ...]) -> str:
    return "nhwc" if shape[-1] in (1, 3) and shape[-3] not in (1, 3) else "nchw"
