"""For `--tune`: races the forms of each costly layer on the GPU, on that layer alone.

A form that wins on one TensorRT release and GPU may lose on another. Each result is cached by the
layer's ops and sizes, so other models with such a layer reuse it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.engine.worker.attempt import attempt
from trtbuild.errors import ModelError, TrtbuildError, first_line
from trtbuild.graph.io import files
from trtbuild.graph.sizes import shapes
from trtbuild.passes import speed
from trtbuild.passes.framework import Context
from trtbuild.pipeline.optimize.forms import Choice, choices
from trtbuild.pipeline.optimize.timing import race
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.plan import specializes
from trtbuild.precision.formats import DTYPES
from trtbuild.precision.rewrite import casts
from trtbuild.profiles.optimization import corner, plan_profiles
from trtbuild.recipe.precision import Precision
from trtbuild.records import Record
from trtbuild.records.graph import Origin
from trtbuild.records.latency import MIN_SPEEDUP, FormRace
from trtbuild.records.manifest import Bindings
from trtbuild.records.precision import PrecisionReport
from trtbuild.records.stages import Runnable

Timer = Callable[[Runnable, Runnable, Sequence[Any], Path], Sequence[tuple[float, float]]]


class _Times(Record):
    rewritten_ms: float
    plain_ms: float


def race_forms(pipeline: Pipeline, timer: Timer = race) -> tuple[FormRace, ...]:
    """Race each layer that a speed pass can rewrite, the costliest first, while there is time."""
    if (report := pipeline.lowered.record.precision) is None:
        return ()
    context, recipe = pipeline.context, pipeline.recipe
    deadline = time.monotonic() + recipe.verify.max_seconds
    passes = pipeline.passes()
    graph, origins = _in_16_bits(passes.result.graph, report), passes.result.checker.origins
    rewriting = passes.context(origins)
    decided = {*passes.settings.skip, *recipe.passes.only}
    steps = [each for each in speed.PASSES if each.is_per_layer and each.name not in decided]
    races = []
    for choice in progress.track("racing forms", choices(graph, steps, rewriting)):
        step, machine = choice.step, (context.target, context.gpu)
        key = step.name, choice.identity, recipe.builder, machine
        found = FormRace(
            name=step.name,
            nodes=tuple(choice.nodes),
            module=origins.get(choice.nodes[0], Origin()).module,
            is_default=step.needed_by(context.target),
        )
        try:
            if time.monotonic() < deadline or context.cache.find("form", key, _Times):
                make = partial(_timed, pipeline, choice, rewriting, timer)
                outcome = context.cache.stage("form", key, _Times, make).record.model_dump()
            else:
                outcome = {"failure": "`verify.max_seconds` was used up"}
        except TrtbuildError as error:
            outcome = {"failure": first_line(error)}
        races.append(found.model_copy(update=outcome))
    return tuple(races)


def winners(races: Sequence[FormRace]) -> dict[str, tuple[str, ...]]:
    """Return the value of `passes.only` for each pass whose default lost a race."""
    changed = dict.fromkeys(each.name for each in races if _rewrites(each) != each.is_default)
    return {
        name: tuple(
            n for each in races if each.name == name and _rewrites(each) for n in each.nodes
        )
        for name in changed
    }


def _rewrites(found: FormRace) -> bool:
    """Return whether to rewrite a layer. The default stands unless it is measurably slower."""
    if found.rewritten_ms is None or found.plain_ms is None:
        return found.is_default
    if found.is_default:
        return found.rewritten_ms < MIN_SPEEDUP * found.plain_ms
    return MIN_SPEEDUP * found.rewritten_ms <= found.plain_ms


def _in_16_bits(graph: gs.Graph, report: PrecisionReport) -> gs.Graph:
    """Convert an fp32 graph for the speed passes. Quantized layers stay fp32, which they skip."""
    narrow = Precision.BF16 if report.requested == Precision.BF16 else Precision.FP16
    others = {each.node for each in (*report.layers, *report.kept) if each.precision != narrow}
    shapes.infer(graph)
    casts.lower(graph, {n.name: DTYPES[narrow] for n in graph.nodes if n.name not in others})
    shapes.infer(graph)
    return graph


def _timed(pipeline: Pipeline, choice: Choice, rewriting: Context, timer: Timer, _: Path) -> _Times:
    scratch = pipeline.context.cache.scratch()
    rewritten, plain = (
        _built(pipeline, choice, graph, scratch / name)
        for name, graph in zip(("rewritten", "plain"), choice.forms(rewriting), strict=True)
    )
    opt = corner(next(iter(choice.piece.profiles or ()), {}), "opt")
    ((rewritten_ms, plain_ms),) = timer(rewritten, plain, [opt], scratch)
    return _Times(rewritten_ms=rewritten_ms, plain_ms=plain_ms)


def _built(pipeline: Pipeline, choice: Choice, graph: gs.Graph, stem: Path) -> Runnable:
    """Build a subgraph, with only the profile that the whole plan uses for its first opt shape."""
    plans, inputs = pipeline.buckets.plans, choice.piece.inputs
    is_exact = specializes(plans.builder, pipeline.context.target)
    first = [each for each in (choice.piece.profiles or ())[:1] if each]
    paths = {"onnx": stem.with_suffix(".onnx"), "plan": stem.with_suffix(".plan")}
    profiles = tuple(plan_profiles(first, specialize=is_exact)[-1:])
    job = plans.job((), stem).model_copy(update=paths | {"inputs": inputs, "profiles": profiles})
    files.save(graph, job.onnx)
    if blockers := attempt(job, job.options.timeout).blockers:
        raise ModelError(f"the {stem.name} form does not build: {blockers[0].message}")
    return Runnable(
        module=job.module,
        options=job.options,
        bindings=Bindings(inputs=inputs, outputs=()),
        profiles=profiles,
        padding=None,
        arithmetic=pipeline.lowered.record.arithmetic,
        files=paths,
    )
