"""The `preprocess` and `postprocess` sections: what the plan does before and after the model."""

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
"""The outputs of `postprocess.nms`."""
MOST_DETECTIONS = 1000
MOST_CANDIDATES = 3840  # TensorRT's TopK takes no more
_USUAL_CANDIDATES = 1024

_SIZE: TypeAdapter[tuple[int, ...]] = TypeAdapter(ImageSize)


class Preprocess(Section):
    dtype: Annotated[Literal["uint8", "float16", "float32"] | None, BeforeValidator(dtype_name)] = (
        None
    )
    """What the caller sends. By default the model's own."""
    layout: Layout | None = None
    """What the caller sends. By default the model's own."""
    channel_order: ChannelOrder = "rgb"
    """What the caller sends."""
    model_channel_order: ChannelOrder | None = None
    """What the model takes. By default `rgb`, or what a hub model's processor gives."""
    scale: Scale | None = None
    """Multiplies the pixels. By default 1/255, or that of a hub model's processor."""
    mean: Means | None = None
    """Subtracted after `scale`: one number, or one for each channel in the model's order. By
    default 0, or that of a hub model's processor."""
    std: Deviations | None = None
    """Divides what is left. By default 1, or that of a hub model's processor."""
    resize: Literal["auto"] | ImageSize | None = None
    """[height, width] or, before a `crop`, the shorter side. `auto` takes the size and the crop of
    a hub model's processor."""
    crop: ImageSize | None = None
    """The side, or [height, width], of a crop from the centre."""
    letterbox: ImageSize | None = None
    """The side, or [height, width], of a box that the frame is fitted into and centred in."""
    fill: float = GREY
    """The pixel value around a frame that does not cover the model's input."""
    filter: Filter | None = None
    """By default `bilinear`, or that of a hub model's processor."""
    antialias: bool | None = None
    """By default `resize` antialiases, as torchvision does, or follows a hub model's processor.
    `false` resizes as OpenCV does."""

    @field_validator("resize", mode="wrap")
    @classmethod
    def _is_auto_or_a_size(cls, value: Any, _: Any) -> Any:
        """Each is validated apart, since an error in a union names every member."""
        if value is None or folded(value) == "auto":
            return folded(value)
        if isinstance(value, str) and not value.strip().isdecimal():
            raise ValueError(f"`{value}` is not a size; write 256, [224, 224] or `auto`")
        return _SIZE.validate_python(value)

    @model_validator(mode="after")
    def _gives_one_size(self) -> Preprocess:
        if self.letterbox and (self.resize or self.crop):
            raise ValueError("`letterbox` sets the size alone; remove `resize` and `crop`")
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
            raise ValueError("only `filter: bilinear` can go without antialiasing")
        return self

    @property
    def takes_frames(self) -> bool:
        """Whether the plan takes frames of any size, and brings them to the model's size."""
        return bool(self.letterbox or self.crop or self.resize)

    @property
    def takes_levels(self) -> bool:
        """Whether the caller's pixels surely run from 0 to 255. With `scale: 1`, floats may not."""
        return self.dtype == "uint8" or self.scale is None or self.scale < 1

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width that the model gets, where the recipe states them."""
        sides = self.letterbox or self.crop or self.resize
        return (sides[0], sides[-1]) if isinstance(sides, tuple) else None

    def with_defaults(self, *, has_processor: bool) -> Preprocess:
        """Fill in the plain defaults, unless a processor is left to give the values."""
        if has_processor and not (self.mean and self.std):
            return self
        plain = {"model_channel_order": "rgb", "scale": 1 / 255, "mean": (0.0,), "std": (1.0,)}
        return self.model_copy(update={k: getattr(self, k) or v for k, v in plain.items()})


class Nms(Section):
    format: Annotated[Literal["yolov5", "yolov8", "separate"], AnyCase]
    """How the head holds its boxes and scores."""
    output: str | None = None
    """The head or, for `separate`, the boxes. Needed where several outputs could be meant."""
    scores: str | None = None
    """For `separate`: the output that holds the scores."""
    box_format: Annotated[Literal["cxcywh", "xyxy", "yxyx"] | None, AnyCase] = None
    """By default `xyxy` for `separate`, and `cxcywh` for the others."""
    normalized: bool = False
    """The boxes run from 0 to 1, and not in the pixels of the model's input."""
    score: float = 0.25
    """A box must score above this."""
    iou: float = Field(0.45, ge=0, le=1)
    """A box is dropped if it overlaps a better one by more than this."""
    limit: int = Field(100, ge=1, le=MOST_DETECTIONS)
    """The most detections in one image."""
    agnostic: bool = False
    """Let boxes of different classes suppress each other."""
    classes: int | None = Field(None, ge=1)
    """How many columns are class scores. The rest go with their box, as `detection_extras`."""
    keypoints: Literal[2, 3] | None = None
    """The extra columns are points of this many numbers, whose x and y follow the boxes."""
    rounds: int | None = Field(None, ge=1, le=100)
    """Suppress in this many parallel rounds: faster, and not exact on a long chain of overlaps."""
    candidates: int | None = Field(None, ge=1, le=MOST_CANDIDATES)
    """Look only at this many of the best boxes. By default all of them, or 1024 with `rounds`."""

    @model_validator(mode="before")
    @classmethod
    def _needs_a_format(cls, value: Any) -> Any:
        if value is True:
            raise ValueError("name the head's format, as in `nms: {format: yolov8}`")
        return value

    @model_validator(mode="after")
    def _is_consistent(self) -> Nms:
        if self.scores and self.format != "separate":
            raise ValueError(f"`scores` has no meaning beside `format: {self.format}`")
        if self.cap and self.cap < self.limit:
            raise ValueError(f"{self.cap} `candidates` cannot fill a `limit` of {self.limit}")
        return self

    @property
    def boxes_are(self) -> str:
        return self.box_format or ("xyxy" if self.format == "separate" else "cxcywh")

    @property
    def cap(self) -> int | None:
        return self.candidates or (_USUAL_CANDIDATES if self.rounds else None)


class Postprocess(Section):
    nms: Nms | None = None
    """Turns a detector's head into its final boxes."""
