"""Holds the recipe settings that affect the ONNX export and the reference outputs."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from trtbuild.frontends.settings import SourceSettings
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.recipe.schema.media import Media


@dataclass(frozen=True)
class ExportSettings(SourceSettings):
    split: tuple[str, ...]
    data: str | Media | None
    calibration_data: str | Media | None
    """Set only for a model with parts, whose export makes each part's calibration samples."""
    criteria: Criteria
    outputs_with_limits: tuple[str, ...]
    max_samples: int
    has_default_nms_limit: bool
    integer_bindings: dict[str, str]

    @staticmethod
    def of(recipe: Recipe) -> ExportSettings:
        nms = recipe.postprocess.nms
        return ExportSettings(
            **vars(SourceSettings.of(recipe)),
            split=recipe.split,
            data=recipe.data,
            calibration_data=recipe.calibration.data if recipe.has_parts else None,
            criteria=recipe.criteria_before_lowering,
            outputs_with_limits=tuple(recipe.verify.outputs),
            max_samples=recipe.verify.max_samples,
            has_default_nms_limit=nms is not None and "limit" not in nms.model_fields_set,
            integer_bindings={key: to for key, to in recipe.bindings.items() if "int" in to},
        )

    @property
    def key(self) -> list[Any]:
        return [getattr(self, each.name) for each in fields(self) if each.compare]
