"""Implements `verify` and `bench`, which run the plans in a build's output folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from trtbuild import frontends
from trtbuild.errors import RecipeError
from trtbuild.pipeline.artifacts import stored
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.optimize import tuning
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.pipeline.stages.export import export_parts
from trtbuild.recipe import Recipe
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest

Shapes = Sequence[Mapping[str, int]]


def verify(context: BuildContext, out: Path, plan: Path | None) -> Manifest:
    """Run the built plans on the GPU, and compare them with their ONNX files run on the CPU.

    Return the build's manifest, with the result of this check.
    """
    build = stored.to_run(context, out, plan)
    from trtbuild.pipeline.checks import parts_check, plan_check

    view = BuildView(build.manifest)
    criteria, builder = context.recipe.criteria, context.recipe.builder

    def checked(part: Manifest) -> Manifest:
        runnable = build.runnable(part, builder)
        onnx, samples = runnable.files["onnx"], runnable.files.get("samples")
        cases = plan_check.cases_by_onnxruntime(part, onnx, samples, criteria)
        check = plan_check.check_engine(runnable, criteria, cases, context.cache.scratch())
        return part.with_engine_check(check)

    # Each part is checked too, since random ops in an early one prevent an end-to-end comparison.
    # A decoder is not: its inputs mean nothing without the calls before them.
    *earlier, last = view.parts
    is_decoder = build.manifest.generation is not None
    manifest = view.with_parts([*map(checked, earlier), last if is_decoder else checked(last)])
    if not view.has_driver:
        return manifest
    cases, cache = parts_check.cases_for_the_plans(manifest, build.paths), context.cache
    check = parts_check.check_on_the_gpu(manifest, build.paths, criteria, builder, cases, cache)
    return manifest.with_engine_check(check)


def bench(
    context: BuildContext,
    out: Path,
    shapes: Shapes,
    *,
    layers: bool,
    calls: int,
    against: str | None,
) -> Manifest:
    """Time each plan of the build in `out`, and return its manifest with the latencies added."""
    recipe = context.recipe
    if against is not None:
        _require_comparable(recipe, against)
    if not recipe.has_parts:  # A shape outside the profiles is refused even with no GPU.
        tuning.shapes_to_time(recipe.profiles, shapes)
    stored.refuse_an_outdated_plan(context, out)
    build = stored.to_run(context, out)
    from trtbuild.pipeline.optimize.timing import inputs_at, mixed_shapes, serve, time_plan

    view, exported = BuildView(build.manifest), export_parts(context).parts if layers else []
    dimensions = {name for part in view.parts for each in part.profiles for name in each.dimensions}

    def with_latency(index: int, part: Manifest) -> Manifest:
        runnable, scratch = build.runnable(part, recipe.builder), context.cache.scratch()
        profiles = [each.dimensions for each in part.profiles if each.is_the_recipes]
        of_other_parts = dimensions - {name for each in profiles for name in each}
        asked = [
            {n: size for n, size in each.items() if n not in of_other_parts} for each in shapes
        ]
        sizes = tuning.shapes_to_time(profiles, asked)
        mixed = [] if shapes or calls < 1 or view.has_driver else mixed_shapes(runnable)
        traffic = serve(runnable, mixed, calls, scratch).traffic if len(mixed) > 1 else None
        if layers:
            pipeline = Pipeline(context, exported[index], recipe).as_in(part)
            detailed = pipeline.variant({"builder.layer_details": True})
            timings = tuning.timings(detailed, sizes, layers=True)
        else:
            timings = time_plan(runnable, sizes, scratch)
        if against:
            settings = ExportSettings.of(context.pinned_recipe())
            peers = frontends.time_in_torch(settings, inputs_at(runnable, sizes), recipe.precision)
            pairs = zip(timings, peers, strict=True)
            timings = tuple(each.model_copy(update={"torch": peer}) for each, peer in pairs)
        return part.model_copy(update={"latency": timings, "traffic": traffic})

    return view.with_parts([with_latency(index, part) for index, part in enumerate(view.parts)])


def _require_comparable(recipe: Recipe, against: str) -> None:
    """Raise RecipeError unless one call of the recipe's torch model does the work of its plan."""
    if against != "torch":
        raise RecipeError(f"a plan can be timed against `torch`, and not against `{against}`")
    if recipe.model.onnx:
        raise RecipeError(
            "this recipe's model is an ONNX file, so there is no torch model to time",
            fix="leave out `--against torch`",
            key=("model", "onnx"),
        )
    if changed := recipe.keys_that_change_the_call:
        raise RecipeError(
            f"with `{changed[0]}`, a plan does other work than a call of the torch model",
            fix="leave out `--against torch`, or time a recipe without that key",
            key=(changed[0],),
        )
