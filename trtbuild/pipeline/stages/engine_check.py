"""The engine check stage: runs a plan on the GPU, and compares its outputs with the model's."""

from __future__ import annotations

from pathlib import Path

from trtbuild import stopwatch
from trtbuild.cache.store import Entry
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.stages.keys import metrics_key
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.stages import Exported, Planned, Runnable


def check_engine(
    context: BuildContext,
    criteria: Criteria,
    exported: Entry[Exported],
    planned: Entry[Planned],
    runnable: Runnable,
) -> StageCheck:
    if context.gpu is None:
        note = "the plan was not run; this machine has no GPU"
        return StageCheck(stage="engine", status="not run", note=note)

    @stopwatch.stage("engine")
    def make(_: Path) -> StageCheck:
        from trtbuild.pipeline.checks import plan_check

        cases = plan_check.cases_of_export(exported, runnable.profiles, criteria)
        return plan_check.check_engine(runnable, criteria, cases, context.cache.scratch())

    plan = planned.digest, planned.sources, runnable.model_dump(exclude={"files", "kernels"})
    key = exported.digest, plan, criteria, metrics_key(criteria, exported.folder), context.gpu
    return context.cache.stage("engine", key, StageCheck, make).record
