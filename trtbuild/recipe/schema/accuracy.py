"""The `data`, `calibration` and `verify` sections: the samples, and how close a result must be."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from trtbuild.errors import Key, suggest
from trtbuild.recipe.schema.fields import (
    AnyCase,
    FilePath,
    PythonObject,
    Section,
    absolute,
    folded,
    is_reference,
    reference,
)
from trtbuild.recipe.schema.images import Images
from trtbuild.recipe.schema.media import Audio, Media, Text
from trtbuild.recipe.schema.processing import Nms

RANDOM = "random"
HELD_OUT_EVERY = 4
MOST_GENERATED = 10_000
"""No more samples are taken from a generator, since it may never end."""


def _media(value: dict[str, Any]) -> Media:
    forms: dict[str, type[Media]] = {"images": Images, "text": Text, "audio": Audio}
    given = [name for name in forms if name in value]
    if len(given) > 1:
        raise ValueError(f"takes one kind of file, and has {' and '.join(given)}")
    if not given:
        known = {name for form in forms.values() for name in form.model_fields}
        hints = (f"; {suggest(str(key), forms)}" for key in value if key not in known)
        raise ValueError(f"needs one of `images`, `text` and `audio`{next(hints, '')}")
    return forms[given[0]].model_validate(value)


def _data_source(value: Any) -> Any:
    if isinstance(value, Media):
        return value
    if isinstance(value, dict):
        return _media(value)
    if not isinstance(value, str):
        raise ValueError(
            "write a path, `file.py:generator`, `random`, or "
            "`{images: FOLDER}`, `{text: FILE}` or `{audio: FOLDER}`"
        )
    if folded(value) == RANDOM:
        return RANDOM
    return reference(value) if is_reference(value) else absolute(value)


def is_generator(data: object) -> bool:
    return isinstance(data, str) and is_reference(data)


Data = Annotated[str | Images | Text | Audio, BeforeValidator(_data_source)]


class Calibration(Section):
    profile: dict[str, Annotated[int, Field(gt=0)]] = Field(default_factory=dict)
    """The sizes at which ranges are measured. A dimension left out keeps each sample's own."""
    method: Annotated[Literal["max", "percentile", "entropy", "mse"], AnyCase] = "mse"
    """How the range of an int8 or fp8 tensor is chosen."""
    percentile: float = Field(99.99, gt=50, le=100)
    """For `method: percentile`."""
    rounding: Annotated[Literal["compensated", "nearest"], AnyCase] = "compensated"
    """How int4 weights, and those of int8 convolutions, are rounded."""
    data: Data | None = None
    """Samples to calibrate on, in place of `data`."""
    cache: FilePath | None = None
    """Ranges to reuse: an earlier build's NAME.ranges, or a TensorRT calibration cache."""


class TopK(Section):
    k: int = Field(1, ge=1)
    """The reference's best class must be among this many best."""
    agreement: float = Field(gt=0, le=1)
    """In at least this share of all the rows that are checked."""


class OutputLimits(Section):
    tolerance: float | None = Field(None, ge=0)
    """The largest relative L2 error or, for integers, share of elements that differ."""
    metric: PythonObject | None = None
    """`file.py:function` of (actual, expected), whose result `tolerance` bounds instead."""
    cosine: float | None = Field(None, gt=0, le=1)
    """The least mean cosine between vectors along `axis`."""
    worst_channel: float | None = Field(None, ge=0)
    """The largest relative L2 error of any one channel of `axis`."""
    top_k: TopK | None = None
    """How often the best class along `axis` must stay the best."""
    axis: int | None = None
    """The axis of channels or classes: by default 1 from four dimensions up, else the last."""


class OutputUse(NamedTuple):
    """What the rest of a recipe tells a check about the model."""

    nms: Nms | None = None
    is_bgr: bool = False
    chooses_tokens: bool = False


class Verify(OutputLimits):
    export_tolerance: float | None = Field(None, ge=0)
    """The tolerance of the fp32 stages that come before a lower precision."""
    outputs: dict[str, OutputLimits] = Field(default_factory=dict)
    """Limits for single outputs."""
    require_engine: bool = False
    """Fail a build that could not run its plan."""
    max_gflops: float = Field(200, gt=0)
    """A max shape that costs more than this is checked on the CPU by shape inference."""
    max_samples: int = Field(256, ge=1)
    """Of more samples than this, the most extreme and an even spread of the others are judged."""
    max_trials: int = Field(150, ge=0)
    """The most graphs that the accuracy search may try. With 0, a missed limit fails the build."""
    max_seconds: float = Field(600, gt=0)
    """How long the accuracy search may take. It then settles for what it has found."""
    detections: float | None = Field(None, gt=0, le=1)
    """The least share of detections that must be neither lost nor gained."""

    @property
    def metrics(self) -> dict[Key, str]:
        """Each of the user's metrics, by the key that names it."""
        found: dict[Key, str | None] = {("verify", "metric"): self.metric}
        found |= {
            ("verify", "outputs", name, "metric"): o.metric for name, o in self.outputs.items()
        }
        return {key: metric for key, metric in found.items() if metric}


class Criteria(Verify):
    """All that a check judges by: the `verify` section, and what the model's outputs are for."""

    task: OutputUse = OutputUse()
