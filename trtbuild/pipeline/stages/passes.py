"""The passes stage: rewrites the fp32 graph for the target TensorRT release, and checks it.

This stage is not cached. It runs at most once, and only if a later stage has a cache miss. The next
stage calls `PassStage.check`, in parallel with its own work where possible.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import stopwatch
from trtbuild.cache.store import Cache, Entry
from trtbuild.pipeline.part import PartSettings
from trtbuild.pipeline.stages.memory import freeze_survivors
from trtbuild.recipe import Recipe
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.graph import PassReport, TensorSpec
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Exported, Rewritten
from trtbuild.targets.target import Target

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

    from trtbuild.accuracy.arithmetic import Arithmetic
    from trtbuild.accuracy.cases import Case
    from trtbuild.accuracy.check import Checker
    from trtbuild.accuracy.limits import Limits
    from trtbuild.graph.origins import Origins
    from trtbuild.passes.framework import Context, Pass

FIND_THE_PASS = "find the pass at fault with `passes.skip`"
_FLOAT64_FIX = (
    "the model computes in float64, which TensorRT lacks, and float32 may be too coarse for these "
    "values. Subtract large offsets before the plan or in integers, or give the inputs a `range` "
    f"or `data` that float32 can hold. If that is not the cause, {FIND_THE_PASS}"
)


@dataclass(frozen=True)
class PassSettings:
    skip: tuple[str, ...]
    only: Mapping[str, tuple[str, ...]]
    extra: tuple[str, ...]
    profiles: tuple[Profile, ...]
    bindings: Mapping[str, str]
    precision: Precision
    builder: Builder
    criteria: Criteria

    @staticmethod
    def of(recipe: Recipe, part: PartSettings, left_out: Collection[str] = ()) -> PassSettings:
        return PassSettings(
            skip=(*recipe.passes.skip, *sorted(left_out)),
            only=recipe.passes.only,
            extra=recipe.passes.extra,
            profiles=part.profiles,
            bindings=part.bindings,
            precision=recipe.precision,
            builder=recipe.builder.for_the_graph(),
            criteria=recipe.criteria_before_lowering,
        )


@dataclass(frozen=True)
class Patched:
    """The fp32 graph after the passes, ready for calibration and conversion to lower precision."""

    graph: gs.Graph
    checker: Checker
    arithmetic: Arithmetic
    reports: list[PassReport]
    late: list[Pass]
    """The passes that wait until the precision has been lowered."""


@dataclass
class PassStage:
    cache: Cache
    settings: PassSettings
    exported: Entry[Exported]
    target: Target

    @cached_property
    def key(self) -> list[object]:
        """Return everything that this stage's graph depends on, for later stages' cache keys."""
        customized = self.customized and self.customized.digest
        return [self.settings, self.exported.digest, self.target, customized]

    @cached_property
    def customized(self) -> Entry[Rewritten] | None:
        """Return the graph after the user's custom passes in `passes.extra`, or None without any.

        Their result is never cached, since user code may behave differently on each run.
        """
        if not self.settings.extra:
            return None
        from trtbuild.passes.registry import FIRST
        from trtbuild.passes.runner import custom_passes

        start = Rewritten(origins=self.exported.record.origins, passes=())
        key = self.exported.digest, self.target, self.settings.profiles, self.settings.skip
        first = self.cache.stage(
            "simplify",
            key,
            Rewritten,
            lambda to: self._saved(FIRST, self.exported.folder, start, to),
        )
        return self.cache.once(
            lambda to: self._saved(
                custom_passes(self.settings.extra), first.folder, first.record, to
            )
        )

    @cached_property
    @stopwatch.stage("passes")
    def result(self) -> Patched:
        from trtbuild.accuracy import arithmetic
        from trtbuild.accuracy.check import Checker
        from trtbuild.graph.io import files
        from trtbuild.passes import registry
        from trtbuild.passes.runner import require_known
        from trtbuild.precision import lowering

        settings, exported, customized = self.settings, self.exported, self.customized
        freeze_survivors(exported.files, until=self.cache)
        require_known(settings.skip, settings.only)
        source = files.load(exported.folder / SOURCE_GRAPH)
        graph = files.load(customized.folder / SOURCE_GRAPH) if customized else source
        precisions = arithmetic.with_bindings(arithmetic.of_source(source), settings.bindings)
        cases = _cases(exported.folder / CASES, exported.record.inputs, source, graph)
        origins = dict((customized or exported).record.origins)
        checker = Checker(exported.record.inputs, cases, origins, tf32=settings.builder.tf32)
        del source
        is_lowered = settings.precision != Precision.FP32
        passes = registry.PASSES[len(registry.FIRST) if customized else 0 :]
        late = [each for each in passes if is_lowered and each.after_precision]
        reports = list(customized.record.passes) if customized else []
        reports += self.run([each for each in passes if each not in late], graph, checker.origins)
        if is_lowered:
            lowering.prepare(graph, settings.precision, self.target, checker)
        return Patched(graph, checker, precisions, reports, late)

    def run(self, passes: Sequence[Pass], graph: gs.Graph, origins: Origins) -> list[PassReport]:
        from trtbuild.passes.runner import run_passes

        asked = self.settings
        return run_passes(graph, passes, self.context(origins), asked.skip, asked.only)

    def context(self, origins: Origins) -> Context:
        from trtbuild.passes.framework import Context

        asked, inputs = self.settings, self.exported.record.inputs
        return Context(
            self.target,
            inputs,
            asked.profiles,
            asked.bindings,
            origins,
            asked.builder,
            asked.precision,
        )

    @stopwatch.stage("passes")
    def _saved(
        self, passes: Sequence[Pass], source: Path, before: Rewritten, to: Path
    ) -> Rewritten:
        from trtbuild.graph.io import files

        graph, origins = files.load(source / SOURCE_GRAPH), dict(before.origins)
        reports = self.run(passes, graph, origins)
        files.save_with_external_data(graph, to / SOURCE_GRAPH)
        return Rewritten(origins=origins, passes=(*before.passes, *reports))

    @property
    def limits(self) -> Limits:
        from trtbuild.accuracy.limits import Limits

        return Limits(self.result.arithmetic, self.settings.criteria)

    @stopwatch.stage("passes")
    def check(self) -> StageCheck:
        """Compare the rewritten graph's outputs with the reference, and locate any mismatch."""
        from trtbuild.accuracy.verdict import Mismatch
        from trtbuild.graph import walk
        from trtbuild.graph.io import files

        graph, checker, limits = self.result.graph, self.result.checker, self.limits
        try:
            return checker.check("passes", graph, limits)
        except Mismatch as error:
            source = files.load(self.exported.folder / SOURCE_GRAPH)
            checker.locate(error, source, graph, limits)
            has_float64 = any(walk.is_dtype(each, "float64") for each in walk.tensors(source))
            error.fix, error.key = _FLOAT64_FIX if has_float64 else FIND_THE_PASS, ("passes",)
            raise


def _cases(
    path: Path, inputs: Sequence[TensorSpec], source: gs.Graph, customized: gs.Graph
) -> list[Case]:
    """Load the test cases, and recompute the expected outputs that depend on a TensorRT plugin.

    A plugin has no CPU implementation, so those outputs come from the `source` graph, run with a
    stand-in for each plugin. If the user's custom passes add or remove a plugin, they come from the
    `customized` graph instead. Only the check on the GPU then compares that graph with the model.
    """
    from trtbuild.accuracy.cases import load_cases
    from trtbuild.accuracy.check import with_graph_as_reference
    from trtbuild.accuracy.cpu import plugins
    from trtbuild.accuracy.output_analysis import analyze_outputs

    base = source if plugins.ops(source) == plugins.ops(customized) else customized
    unknown = plugins.reached(source) | plugins.reached(customized)
    return analyze_outputs(base, with_graph_as_reference(base, load_cases(path), inputs, unknown))
