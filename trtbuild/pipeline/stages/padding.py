"""The padding stage: finds where `Engine` may pad a call, and chooses the size grid."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from trtbuild import stopwatch
from trtbuild.cache.store import Cache, Entry
from trtbuild.profiles import size_grid
from trtbuild.profiles.buckets import dimensions_of
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.buckets import Padding
from trtbuild.records.stages import Exported
from trtbuild.targets.target import Target


@dataclass(frozen=True)
class PaddingSettings:
    profiles: tuple[Profile, ...]
    for_buckets: tuple[str, ...]
    for_the_grid: tuple[str, ...]
    max_gflops: float

    @staticmethod
    def of(recipe: Recipe, profiles: tuple[Profile, ...], target: Target) -> PaddingSettings:
        builder = recipe.builder
        is_wanted = target.flavor == "rtx" if builder.size_grid is None else builder.size_grid
        has_grid = is_wanted and not recipe.has_parts
        return PaddingSettings(
            profiles,
            tuple(dimensions_of(builder.buckets, profiles)),
            tuple(size_grid.grid_dimensions(profiles) if has_grid else ()),
            recipe.verify.max_gflops,
        )


@dataclass(frozen=True)
class PaddingStage:
    cache: Cache
    exported: Entry[Exported]
    settings: PaddingSettings

    @property
    def has_work(self) -> bool:
        """Whether `result` would run the model, and not just read the cache."""
        return self._is_wanted and self.cache.find("padding", self._key, Padding) is None

    def result(self) -> Padding | None:
        """Return how calls can be padded without changing their results, or None if none pads."""
        if not self._is_wanted:
            return None
        return self.cache.stage("padding", self._key, Padding, self._make).record

    @property
    def _is_wanted(self) -> bool:
        return bool(self.settings.for_buckets or self.settings.for_the_grid)

    @property
    def _key(self) -> tuple[object, ...]:
        return self.exported.digest, self.settings

    @stopwatch.stage("padding")
    def _make(self, _: Path) -> Padding:
        from trtbuild.pipeline.checks.safe_padding import find_safe_padding

        asked = self.settings
        return find_safe_padding(
            self.exported, asked.profiles, asked.for_buckets, asked.for_the_grid, asked.max_gflops
        )
