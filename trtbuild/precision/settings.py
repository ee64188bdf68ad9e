"""Holds the recipe settings that calibration and the conversion to lower precision depend on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Calibration, Criteria
from trtbuild.recipe.schema.media import Media
from trtbuild.recipe.schema.model import Profile


@dataclass(frozen=True)
class CalibrationSettings:
    precision: Precision
    profiles: tuple[Profile, ...]
    data: str | Media | None
    calibration: Calibration


@dataclass(frozen=True)
class PrecisionSettings(CalibrationSettings):
    keep: Mapping[str, Precision]
    criteria: Criteria
    error_share: float
    """The fraction of the limits that this graph may use. It is below 1 if parts' errors add up."""
    slower: tuple[str, ...] = ()
    """The layers that are not quantized, since that measured slower on the GPU."""
