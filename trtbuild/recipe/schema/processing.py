"""Defines `preprocess` and `postprocess`: the steps that a plan runs before and after the model."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from trtbuild.recipe.schema.fields import AnyCase, Section, dtype_name, folded
from trtbuild.recipe.schema.pixels import (
    GREY,
    ChannelOrder,
    Deviations,
    Filter,
    ImageSize,
    Layout,
    Means,
    Scale,
)

COUNT, BOXES, SCORES = "num_detections", "detection_boxes", "detection_scores"
CLASSES, EXTRAS = "detection_classes", "detection_extras"
DETECTIONS = (COUNT, BOXES, SCORES, CLASSES, EXTRAS)
"""The output names of `postprocess.nms`."""
MOST_DETECTIONS = 1000
MOST_CANDIDATES = 3840  # This is the largest K of TensorRT's TopK.
_DEFAULT_CANDIDATES = 1024

_SIZE: TypeAdapter[tuple[int, ...]] = TypeAdapter(ImageSize)


class Preprocess(Section):
    dtype: Annotated[Literal["uint8", "float16", "float32"] | None, BeforeValidator(dtype_name)] = (
        None
    )
    """The dtype that the caller sends. By default the model's dtype."""
    layout: Layout | None = None
    """The layout that the caller sends. By default the model's layout."""
    channel_order: ChannelOrder = "rgb"
    """The channel order that the caller sends."""
    model_channel_order: ChannelOrder | None = None
    """The channel order that the model takes. By default `rgb`, or a hub processor's order."""
    scale: Scale | None = None
    """The factor that pixels are multiplied by. By default 1/255, or a hub processor's factor."""
    mean: Means | None = None
    """The mean that is subtracted after `scale`: one number, or one per channel in the model's
    order. By default 0, or a hub processor's mean.
    """
    std: Deviations | None = None
    """The standard deviation to divide by after `mean`. By default 1, or a hub processor's."""
    resize: Literal["auto"] | ImageSize | None = None
    """The size to resize to: [height, width], or the shorter side before a `crop`. `auto` takes the
    size and the crop from a hub model's processor.
    """
    crop: ImageSize | None = None
    """The size of a centre crop: one side, or [height, width]."""
    letterbox: ImageSize | None = None
    """The size to fit the image into, keeping its aspect ratio: a side, or [height, width]."""
    fill: float = GREY
    """The pixel value that pads an image which does not cover the model's input."""
    filter: Filter | None = None
    """The interpolation of `resize`. By default `bilinear`, or a hub processor's filter."""
    antialias: bool | None = None
    """By default `resize` antialiases, as torchvision does, or follows a hub model's processor.
    `false` resizes as OpenCV does."""

    @field_validator("resize", mode="wrap")
    @classmethod
    def _is_auto_or_a_size(cls, value: Any, _: Any) -> Any:
        """Validate `auto` and sizes separately, since pydantic's error for a union is unclear."""
        if value is None or folded(value) == "auto":
            return folded(value)
        if isinstance(value, str) and not value.strip().isdecimal():
            raise ValueError(f"`{value}` is not a size; write 256, [224, 224] or `auto`")
        return _SIZE.validate_python(value)

    @model_validator(mode="after")
    def _gives_one_size(self) -> Preprocess:
        if self.letterbox and (self.resize or self.crop):
            raise ValueError("`letterbox` already sets the size; remove `resize` and `crop`")
        if self.resize == "auto" and self.crop:
            raise ValueError("`resize: auto` sets the crop too; remove `crop`")
        if self.resize and len(self.resize) == 1 and not self.crop:
            side = self.resize[0]
            raise ValueError(
                f"`resize: {side}` sets only the shorter side; add `crop: {side}`, or write "
                f"`resize: [{side}, {side}]` or `letterbox: {side}`"
            )
        if (self.filter or self.antialias) and not self.resize:
            raise ValueError(
                "`filter` and `antialias` go with `resize`; a `letterbox` is bilinear with no "
                "antialiasing, as in Ultralytics"
            )
        if self.filter == "bicubic" and self.antialias is False:
            raise ValueError(
                "`filter: bicubic` always antialiases; remove `antialias`, or use `bilinear`"
            )
        return self

    @property
    def takes_frames(self) -> bool:
        """Return whether the plan takes images of any size, and resizes them for the model."""
        return bool(self.letterbox or self.crop or self.resize)

    @property
    def takes_0_to_255(self) -> bool:
        """Return whether the pixels passed to the plan are known to range from 0 to 255.

        They are not if they are floats with `scale: 1`, which may have any range.
        """
        return self.dtype == "uint8" or self.scale is None or self.scale < 1

    @property
    def size(self) -> tuple[int, int] | None:
        """Return the height and width that the model gets, or None if the recipe omits them."""
        sides = self.letterbox or self.crop or self.resize
        return (sides[0], sides[-1]) if isinstance(sides, tuple) else None

    def with_defaults(self, *, has_processor: bool) -> Preprocess:
        """Return a copy with defaults for the unset `scale`, `mean`, `std` and channel order.

        They stay unset if the model's Hugging Face or timm image processor will supply them.
        """
        if has_processor and not (self.mean and self.std):
            return self
        plain = {"model_channel_order": "rgb", "scale": 1 / 255, "mean": (0.0,), "std": (1.0,)}
        return self.model_copy(update={k: getattr(self, k) or v for k, v in plain.items()})


class Nms(Section):
    format: Annotated[Literal["yolov5", "yolov8", "separate"], AnyCase]
    """The layout of the boxes and scores in the detector's raw output."""
    output: str | None = None
    """The output that holds the boxes. It is needed only if several outputs could be meant."""
    scores: str | None = None
    """The output that holds the scores, for `format: separate`."""
    box_format: Annotated[Literal["cxcywh", "xyxy", "yxyx"] | None, AnyCase] = None
    """The box coordinates. By default `xyxy` for `separate`, and `cxcywh` for other formats."""
    normalized: bool = False
    """Whether box coordinates run from 0 to 1, instead of being pixels of the model's input."""
    score: float = 0.25
    """The confidence threshold. A box must score above it."""
    iou: float = Field(0.45, ge=0, le=1)
    """The IoU threshold. A box is dropped if it overlaps a better box by more than this."""
    limit: int = Field(100, ge=1, le=MOST_DETECTIONS)
    """The most detections in one image."""
    agnostic: bool = False
    """Let boxes of different classes suppress each other."""
    classes: int | None = Field(None, ge=1)
    """The number of class score columns. Any further columns become `detection_extras`."""
    keypoints: Literal[2, 3] | None = None
    """The values per keypoint, if the extra columns are keypoints to rescale with the boxes."""
    rounds: int | None = Field(None, ge=1, le=100)
    """Run NMS in this many parallel rounds. It is faster, but inexact on long overlap chains."""
    candidates: int | None = Field(None, ge=1, le=MOST_CANDIDATES)
    """Consider only this many top-scoring boxes. By default all, or 1024 with `rounds`."""

    @model_validator(mode="before")
    @classmethod
    def _needs_a_format(cls, value: Any) -> Any:
        if value is True:
            raise ValueError(
                "`nms: true` is not enough: NMS needs the detector's output format, as in `nms: "
                "{format: yolov8}`"
            )
        return value

    @model_validator(mode="after")
    def _is_consistent(self) -> Nms:
        if self.scores and self.format != "separate":
            raise ValueError(
                f"`scores` is only for `format: separate`, not `{self.format}`; remove it"
            )
        if self.cap and self.cap < self.limit:
            raise ValueError(
                f"{self.cap} `candidates` cannot fill a `limit` of {self.limit}; "
                "raise `candidates`, or lower `limit`"
            )
        return self

    @property
    def resolved_box_format(self) -> str:
        return self.box_format or ("xyxy" if self.format == "separate" else "cxcywh")

    @property
    def cap(self) -> int | None:
        """Return how many top-scoring boxes NMS considers, or None if it considers all."""
        return self.candidates or (_DEFAULT_CANDIDATES if self.rounds else None)


class Postprocess(Section):
    nms: Nms | None = None
    """Adds non-maximum suppression, which turns a detector's raw output into final boxes."""
