"""When an optional step of ours breaks a build, finds it by bisection and goes on without it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trtbuild import progress
from trtbuild.errors import AccuracyError, InternalError, TrtbuildError, listed
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.plan import Refused, specializes
from trtbuild.recipe.settings import EXACT_PROFILES
from trtbuild.records import Record
from trtbuild.records.manifest import LeftOut

Goal = Literal["lowered", "engine_check"]
"""The last stage that must succeed."""
_TIDYING = ("fold_weights", "simplify", "int32", "cleanup")


class _Remembered(Record):
    left_out: tuple[LeftOut, ...]


def recovered(pipeline: Pipeline, goal: Goal) -> Pipeline:
    """The pipeline with its goal reached, and with as little left out as that took."""
    recipe, gpu = pipeline.recipe, pipeline.gpu if goal == "engine_check" else None
    key = goal, pipeline.exported.digest, recipe.as_json(), pipeline.target, gpu
    # Reuse an earlier finding, unless the user's passes ran: no cache key covers their code.
    if not recipe.passes.extra and (known := pipeline.cache.find("left-out", key, _Remembered)):
        pipeline = pipeline.leaving_out(known.record.left_out)
    attempts = _Attempts(pipeline, goal)
    if (failure := attempts.failure(())) is None:
        return pipeline
    faster, tidier = _optional_steps(pipeline)
    suspects = next((each for each in (faster, faster + tidier) if attempts.works(each)), None)
    if suspects is None:
        raise attempts.failure(faster) or failure  # a graph without our rewrites shows the cause
    culprits = _bisect((), suspects, attempts.works)
    reason = _reason(failure)
    pipeline = pipeline.leaving_out([LeftOut(name=name, reason=reason) for name in culprits])
    record = _Remembered(left_out=pipeline.left_out)
    pipeline.cache.stage("left-out", key, _Remembered, lambda _: record)
    return pipeline


@dataclass
class _Attempts:
    pipeline: Pipeline
    goal: Goal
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
            if self.goal == "engine_check":
                _ = pipeline.planned
            getattr(pipeline, self.goal)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            if not without and not _may_be_ours(error):
                raise
            return error
        return None


def _may_be_ours(error: Exception) -> bool:
    """A precision that misses its limits has had its own search, which rules out the passes."""
    if isinstance(error, AccuracyError):
        return error.key != ("precision",)
    is_bug = isinstance(error, InternalError) or not isinstance(error, TrtbuildError)
    return is_bug or isinstance(error, Refused) or getattr(error, "key", ()) == ("passes",)


def _optional_steps(pipeline: Pipeline) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that are for speed, and those that only tidy the graph. Each may have had a part."""
    from trtbuild.passes.speed import PASSES

    faster = [each.name for each in PASSES if each.needed_by(pipeline.target)]
    idle = {*pipeline.recipe.passes.skip, *(each.name for each in pipeline.left_out)}
    if "lowered" in vars(pipeline):  # the graph was made, so its passes have reported
        idle |= {each.name for each in pipeline.lowered.record.passes if not each.changes}
        builder, is_dynamic = pipeline.recipe.builder, bool(pipeline.recipe.profiles)
        has_exact = specializes(builder, pipeline.target) or builder.buckets != "off"
        if is_dynamic and has_exact:
            faster.append(EXACT_PROFILES)
    return (
        tuple(name for name in faster if name not in idle),
        tuple(name for name in _TIDYING if name not in idle),
    )


def _bisect(
    gone: tuple[str, ...], suspects: tuple[str, ...], works: Callable[[Sequence[str]], bool]
) -> tuple[str, ...]:
    """The suspects that must go as well. Without `gone` it fails, and without both it works."""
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
