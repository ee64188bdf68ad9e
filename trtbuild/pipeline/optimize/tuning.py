"""Times a plan on the GPU and, for `--tune`, searches for faster settings."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtbuild import progress
from trtbuild.errors import AccuracyError, ModelError, RecipeError, first_line, suggest
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.profiles.optimization import Sizes, corner, describe, holds
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.model import Profile
from trtbuild.records import Record
from trtbuild.records.latency import MIN_SPEEDUP, Timing, Trial


class _Latency(Record):
    timings: tuple[Timing, ...]


def shapes_to_time(
    profiles: Sequence[Profile], asked: Sequence[Mapping[str, int]] = ()
) -> list[Sizes]:
    """Return the shapes to benchmark: those in `asked`, or by default each profile's opt shape.

    A dimension that a shape in `asked` omits gets its opt size.
    """
    profiles = profiles or ({},)
    shapes = [] if asked else [corner(profile, "opt") for profile in profiles]
    for sizes in asked:
        if name := next((each for each in sizes if each not in profiles[0]), None):
            raise RecipeError(
                f"there is no dimension `{name}` in the recipe's profiles",
                fix=suggest(name, profiles[0]),
            )
        holder = next((profile for profile in profiles if holds(profile, sizes)), None)
        if holder is None:
            ranges = (f"  profile {i}: {describe(each)}" for i, each in enumerate(profiles))
            raise RecipeError(
                "\n".join([f"no profile holds {describe(sizes)}", *ranges]), key=("profiles",)
            )
        shapes.append(corner(holder, "opt") | dict(sizes))
    return shapes


def timings(
    pipeline: Pipeline, shapes: Sequence[Sizes], *, layers: bool = False
) -> tuple[Timing, ...]:
    from trtbuild.pipeline.optimize.timing import time_plan

    origins = pipeline.lowered.record.origins if layers else None
    return time_plan(pipeline.runnable, shapes, pipeline.context.cache.scratch(), origins)


def tune(pipeline: Pipeline) -> tuple[Pipeline, tuple[Trial, ...]]:
    """Try one recipe change at a time, and keep each that is faster and passes every check.

    Return the fastest pipeline, and a record of each trial.
    """
    from trtbuild.pipeline.optimize import form_races

    best, kept, fastest = pipeline, 0, _verified_time(pipeline)
    races = form_races.race_forms(pipeline)
    trials = [Trial(settings={}, median_ms=fastest, forms=races)]
    for key, value in _changes(pipeline, form_races.winners(races), {each.name for each in races}):
        so_far = trials[kept].settings
        if key == "passes.skip":
            value = (*best.recipe.passes.skip, value)
        settings = so_far | {key: value}
        progress.step(f"trying {key}: {value}")
        candidate = pipeline.variant(settings)
        try:
            if candidate.planned.files == best.planned.files:
                continue
            median = _verified_time(candidate)
        except (AccuracyError, ModelError) as error:
            trials.append(Trial(settings=settings, failure=first_line(error)))
            continue
        trials.append(Trial(settings=settings, median_ms=median))
        if fastest / median >= MIN_SPEEDUP:
            best, kept, fastest = candidate, len(trials) - 1, median
    trials[kept] = trials[kept].model_copy(update={"chosen": True})
    return best, tuple(trials)


def _changes(
    pipeline: Pipeline, forms: Mapping[str, Sequence[str]], raced: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """Yield each recipe key to try, with its value.

    `forms` is the value of `passes.only` that won the per-layer races, and `raced` names the passes
    that those races have already decided.
    """
    from trtbuild.passes.speed import PASSES

    recipe, options = pipeline.recipe, pipeline.recipe.builder
    # A higher precision than the recipe asks for is always allowed.
    if recipe.precision not in (Precision.FP32, Precision.FP16):
        yield "precision", Precision.FP16
    if forms:
        yield "passes.only", {**recipe.passes.only, **forms}
    reports = pipeline.lowered.record.passes
    fired = {each.name for each in reports if each.changes and each.name not in raced}
    yield from (("passes.skip", each.name) for each in PASSES if each.name in fired)
    is_specialized = any(p.specializes is not None for p in pipeline.planned.record.profiles)
    if options.specialize is None:
        yield "builder.specialize", not is_specialized
    if options.optimization_level is None:
        yield "builder.optimization_level", 5
    if options.aux_streams is None:
        yield from (("builder.aux_streams", count) for count in (0, 4))


def _verified_time(pipeline: Pipeline) -> float:
    if pipeline.engine_check.status != "passed":
        raise ModelError(f"the plan could not be checked: {pipeline.engine_check.note}")
    return mean_ms(cached_timings(pipeline))


def cached_timings(pipeline: Pipeline) -> tuple[Timing, ...]:
    shapes = shapes_to_time(pipeline.part.settings.profiles)

    def make(_: Path) -> _Latency:
        return _Latency(timings=timings(pipeline, shapes))

    key = pipeline.planned.digest, pipeline.lowered.files, shapes, pipeline.context.gpu
    return pipeline.context.cache.stage("timing", key, _Latency, make).record.timings


def mean_ms(each: Sequence[Timing]) -> float:
    return statistics.geometric_mean(timing.median_ms for timing in each)
