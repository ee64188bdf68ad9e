"""Takes one ONNX graph through the stages of a build, each of which runs lazily and is cached.

fp32 ONNX -passes-> patched ONNX -calibration, precision, repairs-> NAME.onnx -plan-> NAME.plan
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trtbuild.cache.store import Entry
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.part import Part
from trtbuild.pipeline.prefetch import has_room_to_overlap
from trtbuild.pipeline.stages.buckets import Buckets
from trtbuild.pipeline.stages.calibration import calibrate
from trtbuild.pipeline.stages.engine_check import check_engine
from trtbuild.pipeline.stages.memory import freeze_survivors
from trtbuild.pipeline.stages.padding import PaddingSettings, PaddingStage
from trtbuild.pipeline.stages.passes import PassSettings, PassStage
from trtbuild.pipeline.stages.plan import EXACT_PROFILES, TF32, PlanStage
from trtbuild.pipeline.stages.precision import GraphSettings, lower
from trtbuild.pipeline.stages.repairs import repair
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.manifest import LeftOut, Manifest, Repair
from trtbuild.records.precision import SlowerLayers
from trtbuild.records.stages import Lowered, Planned, Recovered, Runnable


@dataclass(frozen=True)
class Pipeline:
    """Holds one part and the choices made for it. Its properties run the stages on demand."""

    context: BuildContext
    part: Part
    recipe: Recipe
    """The context's recipe, or a variant of it that `--tune` or `bench` is timing."""
    left_out: tuple[LeftOut, ...] = ()
    """The optional passes and builder features that are turned off, since they caused a failure."""
    error_share: float = 1
    """The fraction of the tolerance that this part may use, since the errors of parts add up."""
    makes_plan: bool = False
    repairs: tuple[Repair, ...] = ()
    """The repairs that a search has found, besides those in the recipe."""
    margin: float = 1
    """The fraction of the tolerance that the graph may use when it is emulated on the CPU."""
    slower: tuple[SlowerLayers, ...] = ()
    """The layers that stay in fp16, since they measured slower in 8 bits."""

    def as_in(self, built: Manifest | Recovered) -> Pipeline:
        """Return this pipeline with the skipped passes and workarounds of an earlier build."""
        repaired = replace(self, left_out=(), repairs=built.repairs, margin=built.margin)
        slower = built.slower_layers if isinstance(built, Manifest) else self.slower
        return replace(repaired, slower=slower).leaving_out(built.left_out)

    def with_repairs(self, more: Sequence[Repair]) -> Pipeline:
        new = (each for each in more if each.node not in self.repair_forms)
        named = (each.model_copy(update={"part": self.part.name}) for each in new)
        return replace(self, repairs=(*self.repairs, *named))

    @property
    def repair_forms(self) -> dict[str, RepairForm]:
        return {**self.part.settings.repairs, **{each.node: each.form for each in self.repairs}}

    def leaving_out(self, more: Sequence[LeftOut]) -> Pipeline:
        base = self.variant({TF32: False}) if any(each.name == TF32 for each in more) else self
        return replace(base, left_out=(*self.left_out, *more))

    def without_tf32(self, reason: str) -> Pipeline:
        return self.leaving_out([LeftOut(name=TF32, reason=reason)])

    def variant(self, changes: Mapping[str, Any]) -> Pipeline:
        """Return a copy with recipe settings changed, such as `{"builder.aux_streams": 4}`."""
        return replace(self, recipe=self.recipe.with_changes(changes))

    def passes(self) -> PassStage:
        """Return a new passes stage. It is not kept, since its graph holds all the weights."""
        skipped = {each.name for each in self.left_out} - {EXACT_PROFILES, TF32}
        asked = PassSettings.of(self.recipe, self.part.settings, skipped)
        return PassStage(self.context.cache, asked, self.part.exported, self.context.target)

    @cached_property
    def lowered(self) -> Entry[Lowered]:
        passes, part = self.passes(), self.part
        settings = GraphSettings.of(
            self.recipe, part.settings, self.error_share, self.margin, self.slower
        )
        builder = self.recipe.builder if self.makes_plan else None
        meanwhile = self._prefetching_plan if self._may_prefetch else None
        with self._prefetching_padding():
            calibrated = calibrate(passes, settings.lowering)
            graph = lower(passes, settings, calibrated, builder, meanwhile)
        return repair(passes, graph, self.repair_forms, part.settings.repairs, self.recipe.criteria)

    @cached_property
    def buckets(self) -> Buckets:
        builder = self.recipe.builder
        if EXACT_PROFILES in (each.name for each in self.left_out):
            builder = builder.model_copy(update={"specialize": False, "buckets": "off"})
        plans = PlanStage(self.context, builder, self.part.settings.profiles, self.lowered)
        self.context.prefetcher.wait()  # Every use of the plan, and so of the GPU, starts here.
        return Buckets(plans, self._padding(builder).result())

    @cached_property
    def planned(self) -> Entry[Planned]:
        return self.buckets.plans.build(self.buckets.chosen)

    @property
    def runnable(self) -> Runnable:
        return self.buckets.runnable(self.planned)

    @cached_property
    def engine_check(self) -> StageCheck:
        criteria, exported = self.recipe.criteria, self.part.exported
        return check_engine(self.context, criteria, exported, self.planned, self.runnable)

    def _padding(self, builder: Builder) -> PaddingStage:
        recipe, part = self.recipe.model_copy(update={"builder": builder}), self.part
        settings = PaddingSettings.of(recipe, part.settings.profiles, self.context.target)
        return PaddingStage(self.context.cache, part.exported, settings)

    @property
    def _may_prefetch(self) -> bool:
        """Return whether to run the later stages in the background while the graph is checked.

        That pays only if no later stage changes the graph, and the machine has room for both.
        """
        is_a_retry = self.left_out or self.slower or self.margin < 1
        is_a_variant = self.recipe is not self.context.recipe
        builder = self.recipe.builder
        has_more_steps = self.repair_forms or builder.buckets != "off"
        # A build that timed out in the background would be tried again, for twice the limit.
        is_final = not (is_a_retry or is_a_variant or has_more_steps or builder.timeout)
        return self.makes_plan and is_final and has_room_to_overlap(self.part.exported)

    def _prefetching_padding(self) -> AbstractContextManager[None]:
        """Check the padding in the background, since the passes leave all cores but one idle."""
        stage = self._padding(self.recipe.builder)
        if not self._may_prefetch or not stage.has_work:
            return nullcontext()
        # Two threads that import a package at once may see it half made, so this thread does it.
        import trtbuild.pipeline.checks.safe_padding  # noqa: F401

        # If this came later, it would keep the background thread's graph from being freed.
        freeze_survivors(self.part.exported.files, until=self.context.cache)
        return self.context.prefetcher.running((self.part.name, "padding"), stage.result)

    def _prefetching_plan(self, save: Callable[[Path], Lowered]) -> AbstractContextManager[None]:
        """Build and check the plan of a graph in the background, while the CPU checks the graph."""
        context, recipe, part = self.context, self.recipe, self.part

        def work() -> None:
            graph = context.cache.once(save)
            plans = PlanStage(context, recipe.builder, part.settings.profiles, graph)
            planned = plans.build(())
            # Mainline TensorRT may be timing kernels for another part, and the user's metrics must
            # run in the caller's thread.
            if context.gpu and context.target.flavor == "rtx" and not recipe.criteria.metrics:
                context.prefetcher.wait_for((part.name, "padding"))
                runnable = plans.runnable(planned, self._padding(recipe.builder).result())
                check_engine(context, recipe.criteria, part.exported, planned, runnable)

        return context.prefetcher.running((part.name, "plan"), work)
