"""Searches for a workaround when TensorRT makes a wrong plan, or crashes, on a correct ONNX graph.

until the plan passes, or the time is up:
    if rounding explains the error:   keep more layers in higher precision
    otherwise:                        find the failing nodes; unfuse, rewrite or upcast them
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from trtbuild import machine, stopwatch
from trtbuild.accuracy.limits import Limits
from trtbuild.diagnosis.report import Blocker, report
from trtbuild.diagnosis.subgraphs import SubgraphExtractor, save_reproducer
from trtbuild.errors import MissedInFp32
from trtbuild.graph.io import files
from trtbuild.graph.sizes import shapes
from trtbuild.pipeline.checks.plan_check import WrongPlan
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.prefetch import has_room_to_overlap
from trtbuild.pipeline.repair import faults
from trtbuild.pipeline.repair.amplification import ROUNDING_SPREAD, require_stable
from trtbuild.pipeline.repair.trials import BuildTrials, OutOfTime, RunTrials
from trtbuild.pipeline.stages.plan import Refused
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria

_MARGINS = (0.5, 0.25, 0.1)  # These are the shares of the tolerance to aim for, in turn.
_MOST_ROUNDS = 8
_CORES_A_TRIAL = 2  # TensorRT-RTX compiles a plan's kernels in several threads.
_MOST_AT_ONCE = 4
_NO_REPAIR = (
    "no barrier, other form or higher precision of these nodes helped. Send NVIDIA the saved "
    "files, and try another TensorRT release"
)
_NOT_SEARCHED = "remove `verify.max_trials: 0`, so that trtbuild searches for a repair"
_OUT_OF_TIME = "raise `verify.max_seconds`, so that the search for a repair can finish"


@dataclass
class RepairSearch:
    deadline: float
    """The time on the monotonic clock at which the search stops."""
    unrepaired: list[Blocker] = field(default_factory=list)
    """The failing subgraphs that were located, and that no workaround has fixed."""

    @stopwatch.stage("repair")
    def run(
        self,
        pipeline: Pipeline,
        failure: Exception,
        attempt: Callable[[Pipeline], Exception | None],
    ) -> Pipeline | None:
        """Change the pipeline until `attempt(pipeline)` returns no error, and return that pipeline.

        Return None if nothing is left to try, or if the time is up.
        """
        for _ in range(_MOST_ROUNDS):
            changed = self._changed(pipeline, failure) if time.monotonic() < self.deadline else None
            if changed is None:
                return None
            if (next_failure := attempt(changed)) is None:
                return changed
            pipeline, failure = changed, next_failure
        return None

    def explain(self, failure: Exception) -> bool:
        """Add any failing subgraphs found to a WrongPlan's message. Return whether it changed."""
        if not self.unrepaired or not isinstance(failure, WrongPlan):
            return False
        failure.what += "\n" + report("the graph is right on the CPU", self.unrepaired)
        failure.fix = None
        return True

    def _changed(self, pipeline: Pipeline, failure: Exception) -> Pipeline | None:
        if isinstance(failure, Refused) and failure.is_internal:
            return self._with_builder_repaired(pipeline, failure)
        if isinstance(failure, MissedInFp32):  # TF32 rounds too much for the tightened tolerance.
            return pipeline.without_tf32(failure.what)
        if not isinstance(failure, WrongPlan):
            return None
        if _may_be_rounding(pipeline, failure):
            return _tightened(pipeline) or self._with_values_repaired(pipeline, failure)
        repaired = self._with_values_repaired(pipeline, failure)
        return repaired if repaired or self.unrepaired else _tightened(pipeline)

    def _with_builder_repaired(self, pipeline: Pipeline, failure: Refused) -> Pipeline | None:
        """Return a pipeline with a workaround for each subgraph that crashes TensorRT's builder.

        Return None if any of those subgraphs has no workaround.
        """
        context, repaired = pipeline.context, pipeline
        scratch = context.cache.scratch()
        trials = BuildTrials(failure.job, scratch, self.deadline, _trials_at_once(pipeline))
        diagnosis = failure.diagnosis(context.cache.failures)
        if not pipeline.recipe.verify.max_trials:
            return None
        for rejected in diagnosis.rejections:
            if rejected.subgraph is None or rejected.saved is None:
                return None
            fault = faults.Fault(rejected.subgraph, "TensorRT's builder failed", rejected.saved)
            try:
                found = faults.cheapest_workaround(fault.piece, trials, repaired.repair_forms)
            except OutOfTime:
                return None
            if found is None:
                return None
            repairs = faults.for_each_layer(found, fault, diagnosis.graph, failure.origins)
            repaired = repaired.with_repairs(repairs)
        return None if repaired is pipeline else repaired

    def _with_values_repaired(self, pipeline: Pipeline, failure: WrongPlan) -> Pipeline | None:
        context, lowered = pipeline.context, pipeline.lowered.record
        if not failure.cases:
            return None
        require_stable(pipeline.part.exported, failure)
        job = pipeline.buckets.plans.job((), context.cache.scratch())
        shapes.infer(graph := files.load(job.onnx))
        # The recipe's limits are for the model's outputs, but a subgraph may end at any tensor.
        limits = Limits(lowered.arithmetic, Criteria()).with_tf32()
        trials = RunTrials(
            job,
            job.plan.parent,
            self.deadline,
            _trials_at_once(pipeline),
            graph=graph,
            cases=failure.cases,
            limits=limits,
        )
        piece = faults.locate(SubgraphExtractor(graph, job.inputs, [failure.profile]), trials)
        if piece is None:
            return None
        inputs = [case.inputs for case in trials.cases_of(piece)]
        saved = save_reproducer(piece, context.cache.failures, job.onnx.stem, inputs)
        fault = faults.Fault(piece, "TensorRT computes these nodes wrongly", saved)
        fix = _NOT_SEARCHED
        if pipeline.recipe.verify.max_trials:
            fix = _OUT_OF_TIME
            with suppress(OutOfTime):
                if found := faults.cheapest_workaround(piece, trials, pipeline.repair_forms):
                    repairs = faults.for_each_layer(found, fault, graph, lowered.origins)
                    return pipeline.with_repairs(repairs)
                fix = _NO_REPAIR
        self.unrepaired.append(fault.blocker(lowered.origins, fix))
        return None


def _trials_at_once(pipeline: Pipeline) -> int:
    """Return how many trials this machine has the cores and the memory to run in parallel."""
    most = min(machine.cores() // _CORES_A_TRIAL, _MOST_AT_ONCE)
    exported = pipeline.part.exported
    return next((count for count in range(most, 1, -1) if has_room_to_overlap(exported, count)), 1)


def _may_be_rounding(pipeline: Pipeline, failure: WrongPlan) -> bool:
    """Return whether rounding alone could explain why the plan's error is out of tolerance.

    It could if the error is at most a few times the worst of the graph's emulation on the CPU. The
    emulation's error on the failing case alone would not do, since it is largely chance. A model
    that has needed the accuracy search is known to amplify rounding up to the limit.
    """
    lowered = pipeline.lowered.record
    emulated = [each.used_share for case in lowered.accuracy[-1].cases for each in case.outputs]
    was_searched = lowered.precision and lowered.precision.trials
    worst = 1 if was_searched else pipeline.margin * max(emulated, default=0)
    return failure.used_share <= ROUNDING_SPREAD * worst


def _tightened(pipeline: Pipeline) -> Pipeline | None:
    """Return a pipeline that converts the graph's precision again, to a tighter tolerance.

    That keeps more layers in higher precision. Return None for an fp32 build, if searching is
    turned off, or if the tightest tolerance has been tried.
    """
    recipe = pipeline.recipe
    margin = next((each for each in _MARGINS if each < pipeline.margin), None)
    if margin is None or recipe.precision == Precision.FP32 or not recipe.verify.max_trials:
        return None
    return replace(pipeline, margin=margin)
