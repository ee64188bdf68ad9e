"""What can be asked of a recipe: export, build, verify and bench."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from trtbuild.cache.store import Cache
from trtbuild.engine.gpu import require_gpu
from trtbuild.engine.options import check_options, check_precisions
from trtbuild.errors import MachineError, ModelError, RecipeError
from trtbuild.pipeline import manifests, publishing, tuning
from trtbuild.pipeline.plan import Refused
from trtbuild.pipeline.recovery import recovered
from trtbuild.pipeline.stages import Pipeline
from trtbuild.pipeline.variants import variant
from trtbuild.profiles.buckets import check_buckets
from trtbuild.recipe import Recipe, load_recipe
from trtbuild.recipe.moving import Move, files_of
from trtbuild.records.manifest import Manifest
from trtbuild.records.stages import Runnable
from trtbuild.targets.target import require_installed, resolve

Location = str | os.PathLike[str]
MIXED_CALLS = 2000
_NOT_IN_THE_GRAPH = ("builder", "target", "verify")


def export(
    recipe: Recipe | Location,
    out: Location = "build",
    *,
    force: bool = False,
    cache_dir: Location | None = None,
) -> Manifest:
    """Write NAME.onnx, patched for the target and checked against the model, and NAME.json."""
    with started(recipe, cache_dir, force=force) as pipeline:
        out = Path(out)
        publishing.require_free(pipeline.recipe, out, plan=False)
        pipeline = recovered(pipeline, "lowered")
        manifest = manifests.of_graph(pipeline)
        previous = publishing.previous_manifest(out, manifest.name)
        if (
            previous
            and "plan" in previous.files
            and (previous.recipe, previous.target) == (manifest.recipe, manifest.target)
            and previous.sources == manifest.sources
            and manifest.files.items() <= previous.files.items()
        ):
            manifest = previous  # a plan beside it is still this graph's
        if "plan" not in manifest.files and (plan := out / f"{manifest.name}.plan").exists():
            manifest = manifest.with_warning(f"{plan} is left from another build")
        return _published(pipeline, manifest, manifests.graph_files(pipeline), out)


def build(
    recipe: Recipe | Location,
    out: Location = "build",
    *,
    force: bool = False,
    tune: bool = False,
    cache_dir: Location | None = None,
) -> Manifest:
    """Export, write NAME.plan, and check the plan if this machine has a GPU."""
    with started(recipe, cache_dir, force=force) as pipeline:
        publishing.require_free(pipeline.recipe, Path(out), plan=True)
        _check_machine(pipeline, tune=tune)
        pipeline.will_build = True
        pipeline = recovered(pipeline, "engine_check")
        pipeline, trials = tuning.tune(pipeline) if tune else (pipeline, ())
        manifest = manifests.of_plan(pipeline).with_engine_check(pipeline.engine_check)
        if pipeline.recipe.verify.require_engine and pipeline.engine_check.status != "passed":
            raise ModelError(
                f"the plan could not be checked: {pipeline.engine_check.note}",
                key=("verify", "require_engine"),
            )
        manifest = tuning.compared_with_fp16(
            pipeline, manifest.model_copy(update={"tuning": trials})
        )
        return _published(pipeline, manifest, pipeline.runnable.files, Path(out))


def verify(
    recipe: Recipe | Location,
    out: Location = "build",
    *,
    plan: Location | None = None,
    cache_dir: Location | None = None,
) -> Manifest:
    """Run a plan against onnxruntime. A manifest's path may stand for the recipe.

    Nothing is written: the result is the build's manifest with this engine check in it.
    """
    recipe, out = _recipe_and_folder(recipe, out)
    with started(recipe, cache_dir) as pipeline:
        manifest, runnable = _built(pipeline, out, plan)

        from trtbuild.pipeline.engine_check import cases_by_onnxruntime, check_engine

        files, limits = runnable.files, pipeline.recipe.verify
        cases = cases_by_onnxruntime(manifest, files["onnx"], files.get("samples"), limits)
        check = check_engine(runnable, limits, cases, pipeline.cache.scratch())
        return manifest.with_engine_check(check)


def bench(
    recipe: Recipe | Location,
    out: Location = "build",
    *,
    shapes: Sequence[Mapping[str, int]] = (),
    layers: bool = False,
    calls: int = MIXED_CALLS,
    cache_dir: Location | None = None,
) -> Manifest:
    """Time the plan at `shapes`, or at each profile's opt. Nothing is written.

    Without `shapes`, it also makes `calls` calls of mixed shapes, as a server would.
    `layers` needs the layers' descriptions, so it times a plan built with them from the recipe.
    """
    recipe, out = _recipe_and_folder(recipe, out)
    with started(recipe, cache_dir) as pipeline:
        sizes = tuning.shapes_to_time(pipeline.recipe, shapes)
        manifest, runnable = _built(pipeline, out)

        from trtbuild.pipeline.timing import mixed_shapes, serve, time_plan

        mixed = [] if shapes or calls < 1 else mixed_shapes(runnable)
        if len(mixed) > 1:
            traffic = serve(runnable, mixed, calls, pipeline.cache.scratch()).traffic
            manifest = manifest.model_copy(update={"traffic": traffic})
        if layers:
            detailed = variant(
                pipeline.leaving_out(manifest.left_out), {"builder.layer_details": True}
            )
            timings = tuning.timings(detailed, sizes, layers=True)
        else:
            timings = time_plan(runnable, sizes, pipeline.cache.scratch())
        return manifest.model_copy(update={"latency": timings})


@contextmanager
def started(
    recipe: Recipe | Location, cache_dir: Location | None = None, *, force: bool = False
) -> Iterator[Pipeline]:
    """A pipeline whose errors name the recipe's line, and never are a bare OSError."""
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    try:
        with recipe.locating_errors(), Cache(cache_dir, force=force) as cache:
            try:
                yield Pipeline(recipe, cache)
            except Refused as refusal:
                raise refusal.explained(cache.folder / "failures") from None
    except MemoryError as error:
        raise MachineError("this machine ran out of memory") from error
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        what = f"{error.filename or 'a file'}: {error.strerror or error}"
        raise (MachineError if is_full else RecipeError)(what) from error


def _check_machine(pipeline: Pipeline, *, tune: bool) -> None:
    """Whatever would stop the build at its end stops it before the export."""
    require_installed(pipeline.target)
    check_options(pipeline.recipe.builder, pipeline.target, pipeline.gpu)
    check_buckets(pipeline.recipe.builder.buckets, pipeline.recipe.profiles)
    check_precisions(pipeline.recipe, pipeline.gpu)
    if tune or pipeline.recipe.verify.require_engine:
        require_gpu(pipeline.recipe.builder.device, "tuning" if tune else "`verify.require_engine`")


def _published(
    pipeline: Pipeline, manifest: Manifest, files: Mapping[str, Path], out: Path
) -> Manifest:
    digests = pipeline.cache.digests
    read = {str(file): digest for file in files_of(pipeline.recipe) if (digest := digests.of(file))}
    manifest = manifest.model_copy(update={"recipe_files": read})
    publishing.publish(manifest, files, out, digests)
    return manifest


def _recipe_and_folder(recipe: Recipe | Location, out: Location) -> tuple[Recipe | Location, Path]:
    if isinstance(recipe, Recipe) or Path(recipe).suffix != ".json":
        return recipe, Path(out)
    return Recipe.model_validate(Manifest.read(Path(recipe)).recipe), Path(recipe).parent


def _built(
    pipeline: Pipeline, out: Path, plan: Location | None = None
) -> tuple[Manifest, Runnable]:
    """A plan that this machine is to run, with the manifest of the recipe's graph."""
    gpu = require_gpu(pipeline.recipe.builder.device, "running a plan", "run this on one that has")
    plan = Path(plan or out / f"{pipeline.recipe.name}.plan").absolute()
    if not plan.is_file():
        raise RecipeError(f"there is no plan {plan}", fix="run `trtbuild build` first")
    manifest, files = _current_graph(pipeline, out)
    require_installed(resolve(manifest.target.partition("-")[0]))
    if (
        "plan" not in manifest.files
        or pipeline.cache.digests.of(plan) != manifest.files["plan"].sha256
    ):
        manifest = manifest.with_warning(f"{plan} does not come from this build of the model")
        own = tuple(each for each in manifest.profiles if each.bucket is None)
        manifest = manifest.model_copy(update={"profiles": own, "padding": None})
    return manifest.model_copy(update={"gpu": gpu}), Runnable(
        module=manifest.tensorrt_module,
        options=pipeline.recipe.builder,
        bindings=manifest.bindings,
        profiles=manifest.profiles,
        padding=manifest.padding,
        arithmetic=manifest.arithmetic,
        files=files | {"plan": plan},
    )


def _current_graph(pipeline: Pipeline, out: Path) -> tuple[Manifest, dict[str, Path]]:
    """The graph in `out` while it is the recipe's, so that no torch is needed; else a new one."""
    manifest, digests = (
        publishing.previous_manifest(out, pipeline.recipe.name),
        pipeline.cache.digests,
    )
    if manifest is not None:
        files = {role: out / file.name for role, file in manifest.files.items() if role != "plan"}
        built_from = Recipe.model_validate(manifest.recipe).as_json(without=_NOT_IN_THE_GRAPH)
        move = Move.between(manifest.recipe_files, pipeline.recipe)
        if (
            move.same(built_from, pipeline.recipe.as_json(without=_NOT_IN_THE_GRAPH))
            and all(digests.of(path) == manifest.files[role].sha256 for role, path in files.items())
            and all(digests.of(move.find(p)) in (None, sha) for p, sha in manifest.sources.items())
        ):
            return manifest, files
    pipeline = recovered(pipeline, "lowered")
    return manifests.of_graph(pipeline), manifests.graph_files(pipeline)
