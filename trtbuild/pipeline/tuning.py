"""What a GPU can tell about a job's speed, and the search for a faster variant of it."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtbuild import progress
from trtbuild.errors import AccuracyError, ModelError, RecipeError, first_line, suggest
from trtbuild.pipeline.stages import Pipeline
from trtbuild.profiles.optimization import Sizes, corner, describe, holds
from trtbuild.recipe import Recipe
from trtbuild.records import Record
from trtbuild.records.latency import Timing, Trial
from trtbuild.records.manifest import Manifest

WORTH_KEEPING = 1.02  # a smaller gain is noise
QUANTIZED = ("int8", "fp8")
Settings = dict[str, Any]


class _Latency(Record):
    timings: tuple[Timing, ...]


def shapes_to_time(recipe: Recipe, asked: Sequence[Mapping[str, int]] = ()) -> list[Sizes]:
    """Each profile's opt shape or, for each shape asked for, that with these sizes put in."""
    profiles = recipe.profiles or ({},)
    shapes = [] if asked else [corner(profile, "opt") for profile in profiles]
    for sizes in asked:
        for name in sizes.keys() - profiles[0].keys():
            raise RecipeError(f"there is no dimension `{name}`", fix=suggest(name, profiles[0]))
        holder = next((profile for profile in profiles if holds(profile, sizes)), None)
        if holder is None:
            ranges = (f"  profile {i}: {describe(each)}" for i, each in enumerate(profiles))
            raise RecipeError(
                "\n".join([f"no profile holds {describe(sizes)}", *ranges]), key=("profiles",)
            )
        shapes.append(corner(holder, "opt") | dict(sizes))
    return shapes


def timings(job: Pipeline, shapes: Sequence[Sizes], *, layers: bool = False) -> tuple[Timing, ...]:
    from trtbuild.pipeline.timing import time_plan

    files = job.graph_files() | {"plan": job.plan}
    origins = job.lowered.record.origins if layers else None
    return time_plan(
        job.plan_manifest(), job.recipe.builder, files, shapes, job.cache.scratch(), origins
    )


def variant(job: Pipeline, settings: Settings) -> Pipeline:
    """The same job with some keys changed, such as `builder.aux_streams`."""
    recipe = job.recipe
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if name:
            value = getattr(recipe, section).model_copy(update={name: value})
        recipe = recipe.model_copy(update={section: value})
    return Pipeline(recipe, job.cache)


def compared_with_fp16(job: Pipeline, manifest: Manifest) -> Manifest:
    """On a GPU, add a quantized plan's latency, and a warning unless it beats fp16's."""
    precision = job.recipe.precision
    if precision not in QUANTIZED or job.gpu is None:
        return manifest
    manifest = manifest.model_copy(update={"latency": _remembered(job)})
    try:
        fp16 = _typical(_remembered(variant(job, {"precision": "fp16"})))
    except (AccuracyError, ModelError) as error:
        return manifest.with_warning(f"no fp16 plan to compare its speed with: {first_line(error)}")
    if fp16 / (own := _typical(manifest.latency)) >= WORTH_KEEPING:
        return manifest
    return manifest.with_warning(
        f"{precision} is not faster than fp16 on this GPU: {own:.3f} ms against {fp16:.3f} ms"
    )


def tune(job: Pipeline) -> tuple[Pipeline, tuple[Trial, ...]]:
    """Try one change at a time, and keep each that is faster and passes every check."""
    best, kept, fastest = job, 0, _verified_time(job)
    trials = [Trial(settings={}, median_ms=fastest)]
    for key, value in _changes(job):
        so_far = trials[kept].settings
        if key == "passes.skip":
            value = (*best.recipe.passes.skip, value)
        settings = so_far | {key: value}
        progress.step(f"trying {key}: {value}")
        candidate = variant(job, settings)
        try:
            if candidate.planned.files == best.planned.files:
                continue
            median = _verified_time(candidate)
        except (AccuracyError, ModelError) as error:
            trials.append(Trial(settings=settings, failure=first_line(error)))
            continue
        trials.append(Trial(settings=settings, median_ms=median))
        if fastest / median >= WORTH_KEEPING:
            best, kept, fastest = candidate, len(trials) - 1, median
    trials[kept] = trials[kept].model_copy(update={"chosen": True})
    return best, tuple(trials)


def _changes(job: Pipeline) -> Iterator[tuple[str, Any]]:
    from trtbuild.passes.speed import PASSES

    recipe, options = job.recipe, job.recipe.builder
    if recipe.precision not in ("fp32", "fp16"):  # a recipe allows what is more exact than it asks
        yield "precision", "fp16"
    fired = {report.name for report in job.lowered.record.passes if report.changes}
    yield from (("passes.skip", each.name) for each in PASSES if each.name in fired)
    is_specialized = any(p.specializes is not None for p in job.planned.record.profiles)
    if options.specialize is None:
        yield "builder.specialize", not is_specialized
    if options.optimization_level is None:
        yield "builder.optimization_level", 5
    if options.aux_streams is None:
        yield from (("builder.aux_streams", count) for count in (0, 4))


def _verified_time(job: Pipeline) -> float:
    if job.engine_check.status != "passed":
        raise ModelError(f"the plan could not be checked: {job.engine_check.note}")
    return _typical(_remembered(job))


def _remembered(job: Pipeline) -> tuple[Timing, ...]:
    shapes = shapes_to_time(job.recipe)

    def make(_: Path) -> _Latency:
        return _Latency(timings=timings(job, shapes))

    key = job.planned.digest, job.lowered.files, shapes, job.gpu
    return job.cache.stage("timing", key, _Latency, make).record.timings


def _typical(each: Sequence[Timing]) -> float:
    return statistics.geometric_mean(timing.median_ms for timing in each)
