"""The whole pipeline. Each stage runs when its result is first asked for, unless it is cached.

source -export-> fp32 ONNX -passes, calibration, lowering-> NAME.onnx -plan-> NAME.plan
   `-> reference outputs, with which every stage is compared
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trtbuild.cache.store import Cache, Entry
from trtbuild.engine.gpu import find_gpu
from trtbuild.engine.runtime.kernel_cache import kernels_of
from trtbuild.errors import RecipeError
from trtbuild.pipeline import cached
from trtbuild.pipeline.exporting import revisions
from trtbuild.profiles.buckets import ladder
from trtbuild.recipe import Recipe, secrets
from trtbuild.recipe.paths import argument_paths, named_paths
from trtbuild.recipe.schema.model import Profile
from trtbuild.recipe.settings import (
    CalibrationSettings,
    ExportSettings,
    PassSettings,
    PlanSettings,
    PrecisionSettings,
)
from trtbuild.recipe.yaml.validation import dotted
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.buckets import Bucket, BucketCost, Footprint, Padding
from trtbuild.records.manifest import Gpu, LeftOut
from trtbuild.records.precision import Calibrated
from trtbuild.records.stages import PLAN, Exported, Lowered, Planned, Runnable, files_by_role
from trtbuild.targets.target import Target, resolve


@dataclass
class Pipeline:
    recipe: Recipe
    cache: Cache
    left_out: tuple[LeftOut, ...] = ()
    will_build: bool = False

    def __post_init__(self) -> None:
        self.cache.declare(path for _, path in named_paths(self.recipe))
        arguments = (path for _, path in argument_paths(self.recipe))
        self.cache.declare(path.absolute() for path in arguments if os.path.isfile(path))  # noqa: PTH113 (it never raises)

    def leaving_out(self, more: Sequence[LeftOut]) -> Pipeline:
        other = replace(self, left_out=(*self.left_out, *more))
        other.exported = self.exported  # this saves loading the model again
        return other

    @cached_property
    def target(self) -> Target:
        return resolve(self.recipe.target)

    @cached_property
    def gpu(self) -> Gpu | None:
        return find_gpu(self.recipe.builder.device)

    @property
    def pinned(self) -> Recipe:
        """The recipe with its hub model at a commit, for the stages that read it or samples."""
        if missing := secrets.missing_from(self.recipe.as_json()):
            raise RecipeError(
                f"`{dotted(missing[0])}` is a secret, which a manifest does not store",
                fix=f"build from the recipe's own file, or add `--set {dotted(missing[0])}=...`",
                key=missing[0],
            )
        return revisions.pinned(self.cache, self.recipe)

    @cached_property
    def exported(self) -> Entry[Exported]:
        return cached.export(self.cache, ExportSettings.of(self.pinned))

    @cached_property
    def patched(self) -> cached.Patching:
        settings = PassSettings.of(self.recipe).without([each.name for each in self.left_out])
        return cached.patch(self.cache, settings, self.exported, self.target)

    @cached_property
    def calibrated(self) -> Entry[Calibrated] | None:
        if self.recipe.precision == "fp32":
            return None
        return cached.calibrate(self.cache, CalibrationSettings.of(self.pinned), self.patched)

    @cached_property
    def lowered(self) -> Entry[Lowered]:
        settings = PrecisionSettings.of(self.pinned)
        builder = self.recipe.builder if self.will_build else None
        return cached.lower(self.cache, settings, self.patched, self.calibrated, builder)

    @cached_property
    def padding(self) -> Padding | None:
        if self._plan_settings.builder.buckets == "off":
            return None
        verify = self.recipe.verify_before_lowering
        return cached.check_padding(self.cache, self._plan_settings, verify, self.exported)

    @cached_property
    def buckets(self) -> Sequence[Bucket]:
        if not self._warm_up or self._plan_settings.builder.buckets != "auto":
            return self._ladder
        key = self.lowered.files, self._plan_settings.key, self.target, self.gpu
        return cached.faster_buckets(
            self.cache, self._ladder, lambda b: self._runnable(self._plan(b)), key
        )

    @cached_property
    def planned(self) -> Entry[Planned]:
        return self._plan(self.buckets)

    @property
    def runnable(self) -> Runnable:
        return self._runnable(self.planned)

    @cached_property
    def engine_check(self) -> StageCheck:
        if self.gpu is None:
            return StageCheck(stage="engine", status="not run", note="this machine has no GPU")
        plan = self.planned, self.runnable, self.gpu
        return cached.check_engine(self.cache, self.recipe.verify, self.exported, *plan)

    @cached_property
    def bucket_cost(self) -> BucketCost | None:
        if not self.buckets:
            return None
        plans = self.planned, self._plan(())
        own, plain = map(self._footprint, plans)
        return BucketCost(with_buckets=own, without_buckets=plain)

    @cached_property
    def _ladder(self) -> Sequence[Bucket]:
        settings, padded = self._plan_settings, self.padding.dimensions if self.padding else ()
        return ladder(settings.builder.buckets, settings.profiles, padded)

    @cached_property
    def _warm_up(self) -> list[tuple[Profile, float]]:
        """The seconds of each profile that the plan may have. Later runs reuse these kernels."""
        if not self._ladder or self.gpu is None:
            return []
        whole = self._plan(self._ladder)
        seconds = cached.warm_up(self.cache, whole, self._runnable(whole), self.gpu)
        return list(zip((each.dimensions for each in whole.record.profiles), seconds, strict=True))

    def _footprint(self, planned: Entry[Planned]) -> Footprint:
        own = [each.dimensions for each in planned.record.profiles]
        seconds = sum(each for profile, each in self._warm_up if profile in own)
        footprint = cached.footprint(self.cache, planned, self._runnable(planned), self.gpu)
        return footprint.model_copy(update={"warm_up_s": seconds if self.gpu else None})

    @property
    def _plan_settings(self) -> PlanSettings:
        return PlanSettings.of(self.recipe).without([each.name for each in self.left_out])

    def _plan(self, buckets: Sequence[Bucket]) -> Entry[Planned]:
        settings, machine = self._plan_settings, (self.target, self.gpu)
        return cached.plan(self.cache, settings, tuple(buckets), self.lowered, *machine)

    def _runnable(self, planned: Entry[Planned]) -> Runnable:
        graph = self.lowered
        onnx = graph.files[f"{self.recipe.name}.onnx"]
        return Runnable(
            module=self.target.module,
            options=self.recipe.builder,
            bindings=graph.record.bindings,
            profiles=planned.record.profiles,
            padding=self.padding,
            arithmetic=graph.record.arithmetic,
            files=files_by_role(graph.folder, graph.files) | {"plan": planned.folder / PLAN},
            kernels=kernels_of(onnx.sha256, self.gpu, self.cache.folder),
        )
