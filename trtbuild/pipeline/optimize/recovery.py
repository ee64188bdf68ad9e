"""Finds by bisection the optional pass that breaks a build, and builds without it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trtbuild import progress
from trtbuild.errors import AccuracyError, InternalError, PrecisionFailure, TrtbuildError, listed
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.plan import EXACT_PROFILES, Refused, specializes
from trtbuild.pipeline.stages.precision import InvalidGraph
from trtbuild.records import Record
from trtbuild.records.manifest import LeftOut

_TIDYING = ("fold_weights", "simplify", "int32", "cleanup")


class _Remembered(Record):
    left_out: tuple[LeftOut, ...]


def recovered(pipeline: Pipeline, *, with_plan: bool) -> Pipeline:
    """Return a pipeline whose graph or plan has passed, without the passes that broke it."""
    context, recipe, part = pipeline.context, pipeline.recipe, pipeline.part
    machine = context.target, context.gpu if with_plan else None
    key = with_plan, part.exported.digest, part.settings, recipe.as_json(), machine
    # Reuse the cached list of failing passes, unless the recipe has custom passes.
    if not recipe.passes.extra and (known := context.cache.find("left-out", key, _Remembered)):
        pipeline = pipeline.leaving_out(known.record.left_out)
    attempts = _Attempts(pipeline, with_plan)
    if (failure := attempts.failure(())) is None:
        return pipeline
    faster, tidier = _optional_steps(pipeline, has_graph=attempts.has_graph)
    suspects = next((each for each in (faster, faster + tidier) if attempts.works(each)), None)
    if suspects is None:
        raise attempts.failure(faster) or failure  # A graph without our rewrites shows the cause.
    culprits = _bisect((), suspects, attempts.works)
    reason = _reason(failure)
    pipeline = pipeline.leaving_out([LeftOut(name=name, reason=reason) for name in culprits])
    record = _Remembered(left_out=pipeline.left_out)
    context.cache.stage("left-out", key, _Remembered, lambda _: record)
    return pipeline


@dataclass
class _Attempts:
    pipeline: Pipeline
    with_plan: bool
    has_graph: bool = False
    """Whether the final graph could be made with nothing more left out."""
    _failures: dict[frozenset[str], Exception | None] = field(default_factory=dict)

    def works(self, without: Sequence[str]) -> bool:
        return self.failure(without) is None

    def failure(self, without: Sequence[str]) -> Exception | None:
        if (names := frozenset(without)) not in self._failures:
            self._failures[names] = self._attempt(without)
        return self._failures[names]

    def _attempt(self, without: Sequence[str]) -> Exception | None:
        pipeline = self.pipeline
        if without:
            progress.step(f"trying without {listed(without, 3)}")
            pipeline = pipeline.leaving_out([LeftOut(name=name, reason="") for name in without])
        try:
            _ = pipeline.lowered
            self.has_graph |= not without
            if self.with_plan:
                _ = pipeline.engine_check
        except (OSError, MemoryError):
            raise
        except Exception as error:
            if not without and not _may_come_from_a_pass(error):
                raise
            return error
        return None


def _may_come_from_a_pass(error: Exception) -> bool:
    """Whether a pass might have caused this error. For a PrecisionFailure that is ruled out."""
    if not isinstance(error, TrtbuildError):
        return True
    is_suspect = isinstance(error, AccuracyError | InternalError | InvalidGraph | Refused)
    return is_suspect and not isinstance(error, PrecisionFailure)


def _optional_steps(
    pipeline: Pipeline, *, has_graph: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the steps that may be at fault: those for speed, and those that tidy the graph."""
    from trtbuild.passes.speed import PASSES

    target, builder = pipeline.context.target, pipeline.recipe.builder
    faster = [each.name for each in PASSES if each.needed_by(target)]
    idle = {*pipeline.recipe.passes.skip, *(each.name for each in pipeline.left_out)}
    if has_graph:
        idle |= {each.name for each in pipeline.lowered.record.passes if not each.changes}
        has_exact = specializes(builder, target) or builder.buckets != "off"
        if has_exact and pipeline.part.settings.profiles:
            faster.append(EXACT_PROFILES)
    return (
        tuple(name for name in faster if name not in idle),
        tuple(name for name in _TIDYING if name not in idle),
    )


def _bisect(
    gone: tuple[str, ...], suspects: tuple[str, ...], works: Callable[[Sequence[str]], bool]
) -> tuple[str, ...]:
    """Return the suspects to disable, besides `gone`, for the build to pass."""
    if len(suspects) == 1:
        return suspects
    first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    for half in (first, second):
        if works(gone + half):
            return _bisect(gone, half, works)
    found = _bisect(gone + second, first, works)
    return found + _bisect(gone + found, second, works)


def _reason(failure: Exception) -> str:
    if isinstance(failure, Refused):
        return f"{failure.target} cannot build it: {failure.complaints[0].message[:200]}"
    error = failure if isinstance(failure, TrtbuildError) else InternalError.of(failure)
    return error.what.partition("\n")[0]
