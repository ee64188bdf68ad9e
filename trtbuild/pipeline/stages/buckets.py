"""The buckets stage: chooses the fixed-shape profiles that `Engine` pads calls up to, for speed.

It keeps the buckets that are faster than the dynamic profile, and measures their cost in plan size,
GPU memory and warm-up time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trtbuild.cache.store import Entry
from trtbuild.pipeline.stages.plan import PlanStage
from trtbuild.profiles.buckets import list_buckets
from trtbuild.recipe.schema.model import Profile
from trtbuild.records import Record
from trtbuild.records.buckets import Bucket, BucketCost, Footprint, Padding
from trtbuild.records.stages import PLAN, Planned, Runnable


class _Kept(Record):
    buckets: tuple[Bucket, ...]


class _WarmUp(Record):
    seconds: tuple[float, ...]


@dataclass(frozen=True)
class Buckets:
    plans: PlanStage
    padding: Padding | None

    def runnable(self, planned: Entry[Planned]) -> Runnable:
        return self.plans.runnable(planned, self.padding)

    @cached_property
    def chosen(self) -> Sequence[Bucket]:
        """Return the buckets to build. With `buckets: auto` on a GPU, keep only the faster ones."""
        plans, candidates, cache = self.plans, self._candidates, self.plans.context.cache
        if not self._warm_up or plans.builder.buckets != "auto":
            return candidates

        def make(_: Path) -> _Kept:
            from trtbuild.pipeline.optimize.bucket_timing import faster_ones

            both = (self.runnable(plans.build(each)) for each in (candidates, ()))
            return _Kept(
                buckets=tuple(faster_ones(candidates, next(both), next(both), cache.scratch()))
            )

        return cache.stage("buckets", plans.key(candidates), _Kept, make).record.buckets

    def cost(self) -> BucketCost | None:
        if not self.chosen:
            return None
        own, plain = (self._footprint(self.plans.build(each)) for each in (self.chosen, ()))
        return BucketCost(with_buckets=own, without_buckets=plain)

    @cached_property
    def _candidates(self) -> Sequence[Bucket]:
        padded = self.padding.dimensions if self.padding else ()
        return list_buckets(self.plans.builder.buckets, self.plans.profiles, padded)

    @cached_property
    def _warm_up(self) -> list[tuple[Profile, float]]:
        """Return each profile of the plan with all candidate buckets, and its warm-up seconds.

        The kernels that this compiles are cached for later runs. With no GPU, the list is empty.
        """
        cache, gpu = self.plans.context.cache, self.plans.context.gpu
        if not self._candidates or gpu is None:
            return []
        planned = self.plans.build(self._candidates)

        def make(_: Path) -> _WarmUp:
            from trtbuild.pipeline.optimize.timing import serve

            runnable = self.runnable(planned)
            if runnable.kernels:
                runnable.kernels.unlink(missing_ok=True)
            return _WarmUp(seconds=serve(runnable, [], 0, cache.scratch()).warm_up_s)

        seconds = cache.stage("warm-up", (planned.digest, gpu), _WarmUp, make).record.seconds
        return list(zip((p.dimensions for p in planned.record.profiles), seconds, strict=True))

    def _footprint(self, planned: Entry[Planned]) -> Footprint:
        cache, gpu = self.plans.context.cache, self.plans.context.gpu
        size = planned.files[PLAN].bytes
        if gpu is None:
            return Footprint(plan_bytes=size)

        def make(_: Path) -> Footprint:
            from trtbuild.pipeline.optimize.timing import serve

            memory = serve(self.runnable(planned), [], 0, cache.scratch()).device_memory
            return Footprint(plan_bytes=size, device_memory=memory)

        own = [each.dimensions for each in planned.record.profiles]
        seconds = sum(each for profile, each in self._warm_up if profile in own)
        footprint = cache.stage("footprint", (planned.digest, gpu), Footprint, make).record
        return footprint.model_copy(update={"warm_up_s": seconds})
