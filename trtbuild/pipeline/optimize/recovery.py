"""Recovers from a failed build, by working around a TensorRT bug or skipping an optional pass."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from trtbuild import progress
from trtbuild.diagnosis.minimizing import Condition, fewest_sufficient
from trtbuild.errors import (
    AccuracyError,
    InternalError,
    MissedInFp32,
    PrecisionFailure,
    TrtbuildError,
    listed,
)
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.plan import EXACT_PROFILES, TF32, Refused, specializes
from trtbuild.pipeline.stages.precision import InvalidGraph
from trtbuild.recipe.precision import Precision
from trtbuild.records.manifest import LeftOut
from trtbuild.records.stages import Recovered

_ACCUMULATION = ("wide_sums", "wide_scales")
_TIDYING = ("fold_weights", "simplify", "int32", "cleanup")


def recovered(pipeline: Pipeline, *, with_plan: bool) -> Pipeline:
    """Run the pipeline and, if it fails, search for a workaround. Return the pipeline that passes.

    The ONNX graph must pass its checks, and so must the plan if `with_plan` is set. If nothing
    helps, the failure is raised.
    """
    context, recipe, part = pipeline.context, pipeline.recipe, pipeline.part
    machine = context.target, context.gpu if with_plan else None
    key = with_plan, part.exported.digest, part.settings, recipe.as_json(), pipeline.slower, machine
    # Reuse what an earlier build found, unless the recipe has custom passes.
    if not recipe.passes.extra and (known := context.cache.find("recovery", key, Recovered)):
        pipeline = pipeline.as_in(known.record)
    attempts = _Attempts(pipeline, with_plan)
    if (failure := attempts.failure(())) is None:
        return pipeline
    progress.step(f"looking for a way around this: {_reason(failure)}")
    passing = (
        _in_true_fp32(attempts, failure)
        or _repaired(attempts, failure)
        or _without_faulty_steps(attempts, failure)
    )
    record = Recovered(left_out=passing.left_out, repairs=passing.repairs, margin=passing.margin)
    context.cache.stage("recovery", key, Recovered, lambda _: record)
    return passing


@dataclass
class _Attempts:
    pipeline: Pipeline
    with_plan: bool
    has_graph: bool = False
    """Whether the final ONNX graph passed its checks without skipping any further pass."""
    is_located: bool = False
    """Whether the first failure now names the nodes at fault."""
    _failures: dict[frozenset[str], Exception | None] = field(default_factory=dict)

    def works(self, without: Sequence[str]) -> bool:
        return self.failure(without) is None

    def failure(self, without: Sequence[str]) -> Exception | None:
        if (names := frozenset(without)) not in self._failures:
            pipeline = self.pipeline
            if without:
                progress.step(f"trying without {listed(without, 3)}")
                pipeline = pipeline.leaving_out([LeftOut(name=name, reason="") for name in without])
            self._failures[names] = self.attempt(pipeline)
        return self._failures[names]

    def attempt(self, pipeline: Pipeline) -> Exception | None:
        is_unchanged = pipeline is self.pipeline
        try:
            _ = pipeline.lowered
            self.has_graph |= is_unchanged
            if self.with_plan:
                _ = pipeline.engine_check
        except (OSError, MemoryError):
            raise
        except Exception as error:
            is_hopeless = not (isinstance(error, MissedInFp32) or _may_come_from_a_pass(error))
            if is_unchanged and is_hopeless:
                raise
            return error
        return None


def _in_true_fp32(attempts: _Attempts, failure: Exception) -> Pipeline | None:
    """Return a pipeline with TF32 off, if its rounding alone made a check fail, or else None."""
    if isinstance(failure, MissedInFp32):
        without = attempts.pipeline.without_tf32(_reason(failure))
        return recovered(without, with_plan=attempts.with_plan)
    if not attempts.has_graph:
        return None
    from trtbuild.pipeline.checks.plan_check import WrongPlan

    if not isinstance(failure, WrongPlan) or not failure.may_come_from_tf32:
        return None
    # The layers that a lower precision keeps in fp32 multiply in TF32 too.
    lowered = attempts.pipeline.lowered.record
    shares = lowered.precision.compute_share if lowered.precision else {}
    if lowered.arithmetic != Precision.FP32 and shares.get(Precision.FP32, 0) <= 0.5:
        return None
    if not attempts.works([TF32]):
        failure.rule_out_tf32()
        return None
    return attempts.pipeline.without_tf32(_reason(failure))


def _repaired(attempts: _Attempts, failure: Exception) -> Pipeline | None:
    """Return a pipeline that avoids a TensorRT failure on a correct ONNX graph, or None."""
    if not attempts.has_graph:
        return None
    from trtbuild.pipeline.repair.search import RepairSearch

    search = RepairSearch(time.monotonic() + attempts.pipeline.recipe.verify.max_seconds)
    repaired = search.run(attempts.pipeline, failure, attempts.attempt)
    attempts.is_located = repaired is None and search.explain(failure)
    return repaired


def _without_faulty_steps(attempts: _Attempts, failure: Exception) -> Pipeline:
    """Return a pipeline that skips the optional passes that cause `failure`, found by bisection.

    If skipping all of them does not help, the failure is raised.
    """
    faster, tidier = _optional_steps(attempts.pipeline, has_graph=attempts.has_graph)
    suspects = next((each for each in (faster, faster + tidier) if attempts.works(each)), None)
    if suspects is None:
        # A graph without the speed passes shows the cause best.
        raise failure if attempts.is_located else attempts.failure(faster) or failure
    culprits = fewest_sufficient(suspects, Condition.serial(attempts.works))
    reason = _reason(failure)
    return attempts.pipeline.leaving_out([LeftOut(name=name, reason=reason) for name in culprits])


def _may_come_from_a_pass(error: Exception) -> bool:
    """Return whether a graph pass might have caused this error, so that skipping one may help."""
    if not isinstance(error, TrtbuildError):
        return True
    is_suspect = isinstance(error, AccuracyError | InternalError | InvalidGraph | Refused)
    return is_suspect and not isinstance(error, PrecisionFailure)


def _optional_steps(
    pipeline: Pipeline, *, has_graph: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the passes that a failed build may skip: speed-ups, then clean-ups.

    The plan's fixed-shape profiles count as a speed-up too.
    """
    from trtbuild.passes.speed import PASSES

    target, builder = pipeline.context.target, pipeline.recipe.builder
    chosen = pipeline.recipe.passes.only
    faster = [each.name for each in PASSES if each.needed_by(target) or each.name in chosen]
    faster += _ACCUMULATION
    idle = {*pipeline.recipe.passes.skip, *(each.name for each in pipeline.left_out)}
    if has_graph:
        changed = {each.name for each in pipeline.lowered.record.passes if each.changes}
        idle |= {*faster, *_TIDYING} - changed
        has_exact = specializes(builder, target) or builder.buckets != "off"
        if has_exact and pipeline.part.settings.profiles:
            faster.append(EXACT_PROFILES)
    return (
        tuple(name for name in faster if name not in idle),
        tuple(name for name in _TIDYING if name not in idle),
    )


def _reason(failure: Exception) -> str:
    if isinstance(failure, Refused):
        return f"{failure.target} cannot build it: {failure.builder_errors[0].message[:200]}"
    error = failure if isinstance(failure, TrtbuildError) else InternalError.of(failure)
    return error.what.partition("\n")[0]
