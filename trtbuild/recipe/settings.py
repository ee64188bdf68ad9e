"""What each stage takes from a recipe. A stage sees nothing else, so this is its cache key too."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from trtbuild.recipe.schema.accuracy import Calibration, Verify
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.fields import QUANTIZED
from trtbuild.recipe.schema.kv_cache import KvCache
from trtbuild.recipe.schema.media import Media
from trtbuild.recipe.schema.model import Input, Model, Outputs, Profile
from trtbuild.recipe.schema.processing import Postprocess, Preprocess
from trtbuild.recipe.schema.root import Passes, Recipe

S = TypeVar("S", bound="Settings")
EXACT_PROFILES = "exact profiles"
"""A build can go without these, as it can without an optional pass."""


@dataclass(frozen=True)
class Settings:
    profiles: tuple[Profile, ...]

    @classmethod
    def of(cls: type[S], recipe: Recipe) -> S:
        return cls(**{each.name: getattr(recipe, each.name) for each in fields(cls)})

    @property
    def key(self) -> list[Any]:
        return [getattr(self, each.name) for each in fields(self) if each.compare]


@dataclass(frozen=True)
class ExportSettings(Settings):
    model: Model
    inputs: dict[str, Input]
    outputs: Outputs
    state: dict[str, str]
    preprocess: dict[str, Preprocess]
    postprocess: Postprocess
    kv_cache: KvCache | None
    data: str | Media | None
    verify_before_lowering: Verify
    outputs_with_limits: tuple[str, ...]
    max_samples: int
    has_default_nms_limit: bool
    integer_bindings: dict[str, str]
    target: str = field(compare=False)
    """Only the error of a failed export depends on it."""
    device: int = field(compare=False)


@dataclass(frozen=True)
class DividingSettings(ExportSettings):
    split: tuple[str, ...]
    calibration_data: str | Media | None


@dataclass(frozen=True)
class PassSettings(Settings):
    passes: Passes
    bindings: dict[str, str]
    precision: str
    tf32: bool
    verify_before_lowering: Verify

    def without(self, steps: Collection[str]) -> PassSettings:
        skip = (*self.passes.skip, *sorted(set(steps) - {EXACT_PROFILES}))
        return replace(self, passes=self.passes.model_copy(update={"skip": skip}))


@dataclass(frozen=True)
class CalibrationSettings(Settings):
    precision: str
    data: str | Media | None
    calibration: Calibration

    @property
    def is_quantized(self) -> bool:
        return self.precision in QUANTIZED


@dataclass(frozen=True)
class PrecisionSettings(CalibrationSettings):
    name: str
    keep: dict[str, str]
    verify: Verify
    has_plugins: bool
    error_share: float


@dataclass(frozen=True)
class PlanSettings(Settings):
    builder: Builder

    def without(self, steps: Collection[str]) -> PlanSettings:
        plain = self.builder.model_copy(update={"specialize": False, "buckets": "off"})
        return replace(self, builder=plain) if EXACT_PROFILES in steps else self
