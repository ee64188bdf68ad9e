"""Defines the `data`, `calibration` and `verify` sections: the samples and accuracy limits."""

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
"""One sample in this many is held out of calibration."""
MOST_GENERATED = 10_000
"""The most samples that are read from a generator, since a generator may never end."""


def _media(value: dict[str, Any]) -> Media:
    """Validate a `data` mapping as images, text or audio, depending on which key it has."""
    forms: dict[str, type[Media]] = {"images": Images, "text": Text, "audio": Audio}
    given = [name for name in forms if name in value]
    if len(given) > 1:
        raise ValueError(
            f"a data source takes one kind of file, but this one has {' and '.join(given)}; keep "
            "one"
        )
    if not given:
        known = {name for form in forms.values() for name in form.model_fields}
        hints = (f"; {suggest(str(key), forms)}" for key in value if key not in known)
        raise ValueError(
            "a data source that is a mapping needs one of `images`, `text` and "
            f"`audio`{next(hints, '')}"
        )
    return forms[given[0]].model_validate(value)


def _data_source(value: Any) -> Any:
    """Validate `data`, which is a mapping, `random`, a Python generator or a path."""
    if isinstance(value, Media):
        return value
    if isinstance(value, dict):
        return _media(value)
    if not isinstance(value, str):
        raise ValueError(
            f"a value of type {type(value).__name__} is not a data source; write a path, "
            "`file.py:generator`, `random`, or `{images: FOLDER}`, `{text: FILE}` or "
            "`{audio: FOLDER}`"
        )
    if folded(value) == RANDOM:
        return RANDOM
    return reference(value) if is_reference(value) else absolute(value)


def is_generator(data: object) -> bool:
    return isinstance(data, str) and is_reference(data)


Data = Annotated[str | Images | Text | Audio, BeforeValidator(_data_source)]


class Calibration(Section):
    profile: dict[str, Annotated[int, Field(gt=0)]] = Field(default_factory=dict)
    """The sizes to calibrate at. A dimension that is not listed keeps each sample's size."""
    method: Annotated[Literal["max", "percentile", "entropy", "mse"], AnyCase] = "mse"
    """How the clipping range of an int8 or fp8 tensor is chosen."""
    percentile: float = Field(99.99, gt=50, le=100)
    """The percentile to clip at, for `method: percentile`."""
    rounding: Annotated[Literal["compensated", "nearest"], AnyCase] = "compensated"
    """How int4 weights and the weights of int8 convolutions are rounded."""
    if_faster: bool = True
    """On a GPU, use int8 or fp8 only in the layers where it measures faster than fp16."""
    data: Data | None = None
    """Samples to calibrate on, in place of `data`."""
    cache: FilePath | None = None
    """Calibrated ranges to reuse: an earlier build's NAME.ranges file, or a TensorRT calibration
    cache."""


class TopK(Section):
    k: int = Field(1, ge=1)
    """The reference's top class must be among this many top classes of the result."""
    agreement: float = Field(gt=0, le=1)
    """The minimum fraction of checked predictions that must meet that condition."""


class OutputLimits(Section):
    tolerance: float | None = Field(None, ge=0)
    """The maximum relative L2 error. For integers, the fraction of elements that may differ."""
    metric: PythonObject | None = None
    """Your error function, as `file.py:function`. It takes (actual, expected), and its result must
    be within `tolerance`.
    """
    cosine: float | None = Field(None, gt=0, le=1)
    """The minimum mean cosine similarity between vectors along `axis`."""
    worst_channel: float | None = Field(None, ge=0)
    """The maximum relative L2 error of any one channel along `axis`."""
    top_k: TopK | None = None
    """How often the top class along `axis` must agree with the reference."""
    axis: int | None = None
    """The channel or class axis. By default 1 for rank 4 and above, and otherwise the last."""


class OutputUse(NamedTuple):
    """Says what the model's outputs are used for, which decides how they are compared.

    `nms` is set for detections, and `chooses_tokens` for a text generator's logits. `is_bgr` says
    that the input images are BGR, so that a report can draw them in the right colors.
    """

    nms: Nms | None = None
    is_bgr: bool = False
    chooses_tokens: bool = False


class Verify(OutputLimits):
    export_tolerance: float | None = Field(None, ge=0)
    """The tolerance for the exported fp32 graph, before it is converted to a lower precision."""
    outputs: dict[str, OutputLimits] = Field(default_factory=dict)
    """Limits for individual outputs, by name."""
    require_engine: bool = False
    """Fail a build that could not run its plan."""
    max_gflops: float = Field(200, gt=0)
    """The most GFLOPs that a check on the CPU may cost at a profile's max shape. A more expensive
    shape is checked only by shape inference."""
    max_samples: int = Field(256, ge=1)
    """The most samples to check accuracy on. From a larger set, the samples with extreme values
    and an evenly spaced subset are chosen."""
    max_trials: int = Field(150, ge=0)
    """The most graphs to try when searching for layers to keep in higher precision. With 0 there
    is no search, and a missed accuracy limit fails the build."""
    max_seconds: float = Field(600, gt=0)
    """The time limit of each search: for layers to keep in higher precision, for a repair, and for
    the fastest forms under `--tune`. When it is reached, the best result so far is used."""
    detections: float | None = Field(None, gt=0, le=1)
    """The minimum fraction of detections that must match between the result and the reference."""

    @property
    def metrics(self) -> dict[Key, str]:
        """Return the user's metric functions, as {recipe key: `file.py:function`}."""
        found: dict[Key, str | None] = {("verify", "metric"): self.metric}
        found |= {
            ("verify", "outputs", name, "metric"): o.metric for name, o in self.outputs.items()
        }
        return {key: metric for key, metric in found.items() if metric}


class Criteria(Verify):
    """The settings of an accuracy check: the `verify` section, and how the outputs are used."""

    task: OutputUse = OutputUse()
