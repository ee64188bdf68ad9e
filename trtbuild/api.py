"""Defines the Python API: export, build, verify and bench, each of which takes a recipe."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from trtbuild import writing
from trtbuild.cache.folder_labels import LABEL, FolderLabels
from trtbuild.cache.folders import default_folder
from trtbuild.cache.store import Cache
from trtbuild.engine.builder_options import check_options, check_precisions
from trtbuild.engine.gpu import require_gpu
from trtbuild.errors import MachineError, ModelError, RecipeError, TrtbuildError
from trtbuild.pipeline.artifacts import locations, publishing, running
from trtbuild.pipeline.build import make_graphs, make_plans
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.stages.plan import Refused
from trtbuild.pipeline.validation import validate_recipe
from trtbuild.recipe import Recipe, load_recipe, secrets
from trtbuild.recipe.key_paths import value_at
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest
from trtbuild.targets.target import require_installed

Location = str | os.PathLike[str]
MIXED_CALLS = 2000


def export(
    recipe: Recipe | Location,
    out: Location = "build",
    *,
    force: bool = False,
    cache_dir: Location | None = None,
) -> Manifest:
    """Export the model to NAME.onnx, check it against the source model, and write NAME.json.

    The graph is already rewritten for the target TensorRT release, and converted to the recipe's
    precision.
    """
    with started(recipe, cache_dir, force=force) as context:
        out = Path(out)
        validate_recipe(context.recipe)
        publishing.require_free(context.recipe, out, plan=False)
        manifest, files = make_graphs(context)
        manifest = publishing.as_stored(context, manifest, out)
        manifest = publishing.with_earlier_plan(manifest, out, context.cache.digests)
        return publishing.publish(context, manifest, files, out)


def build(
    recipe: Recipe | Location,
    out: Location = "build",
    *,
    force: bool = False,
    tune: bool = False,
    cache_dir: Location | None = None,
) -> Manifest:
    """Export the model, build NAME.plan, and check the plan if this machine has a GPU."""
    with started(recipe, cache_dir, force=force) as context:
        publishing.require_free(context.recipe, Path(out), plan=True)
        _check_machine(context, tune=tune)
        manifest, files = make_plans(context, tune=tune)
        engine = BuildView(manifest).check("engine")
        if context.recipe.verify.require_engine and engine.status != "passed":
            raise ModelError(
                f"the plan could not be checked: {engine.note}",
                key=("verify", "require_engine"),
            )
        manifest = publishing.as_stored(context, manifest, Path(out))
        return publishing.publish(context, manifest, files, Path(out))


def verify(
    recipe: Recipe | Location,
    out: Location = "build",
    *,
    plan: Location | None = None,
    cache_dir: Location | None = None,
) -> Manifest:
    """Run a built plan on the GPU, and compare its outputs with onnxruntime's.

    `recipe` may also be the path of a manifest. Nothing is written: the result is the build's
    manifest, updated with this check.
    """
    recipe, out = _recipe_and_folder(recipe, out, cache_dir)
    with started(recipe, cache_dir) as context:
        return running.verify(context, out, Path(plan) if plan else None)


def bench(
    recipe: Recipe | Location,
    out: Location = "build",
    *,
    shapes: Sequence[Mapping[str, int]] = (),
    layers: bool = False,
    calls: int = MIXED_CALLS,
    against: Literal["torch"] | None = None,
    cache_dir: Location | None = None,
) -> Manifest:
    """Measure the latency of the plan in the folder `out`, and write nothing.

    The plan is timed at `shapes`. By default it is timed at each profile's opt shape, and then on a
    stream of mixed shapes whose length is `calls`. With `layers`, the plan is rebuilt with layer
    details, and its layers are ranked by the time that they lose. With `against="torch"`, the torch
    model is timed too, eager and compiled.
    """
    recipe, out = _recipe_and_folder(recipe, out, cache_dir)
    with started(recipe, cache_dir) as context:
        return running.bench(context, out, shapes, layers=layers, calls=calls, against=against)


@contextmanager
def started(
    recipe: Recipe | Location, cache_dir: Location | None = None, *, force: bool = False
) -> Iterator[BuildContext]:
    """Load the recipe, open the cache, and yield the context for one command.

    Errors raised in the block get the recipe's file and line, and have their secrets removed. An
    OSError or MemoryError becomes a TrtbuildError.
    """
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    secrets.hidden_in(recipe.as_json())  # This registers the secrets, to redact them later.
    try:
        with recipe.locating_errors(), writing.guarded(), Cache(cache_dir, force=force) as cache:
            try:
                yield BuildContext(recipe, cache)
            except Refused as refusal:
                raise refusal.explained(cache.failures) from None
    except TrtbuildError as error:
        error.what, error.fix = secrets.hidden(error.what), error.fix and secrets.hidden(error.fix)
        error.args = (error.what,)
        if error.key and LABEL.search(str(value_at(recipe.as_json(), error.key))):
            # The recipe comes from a manifest, which has a placeholder for a private folder.
            error.fix = "the manifest omits that file's location; pass it with `--set KEY=PATH`"
        raise
    except MemoryError as error:
        raise MachineError("this machine ran out of memory") from error
    except OSError as error:
        reason = error.strerror or error
        if error.errno in writing.DISK_FULL:  # `writing` has already handled a full output folder.
            raise MachineError(
                f"the disk of the cache folder {cache_dir or default_folder()} is full: {reason}",
                fix="free some space there, or choose another with `--cache-dir`",
            ) from error
        raise RecipeError(f"{error.filename or 'a file'}: {reason}") from error


def _check_machine(context: BuildContext, *, tune: bool) -> None:
    """Fail before the export if this machine could not finish the build."""
    validate_recipe(context.recipe)
    require_installed(context.target)
    check_options(context.recipe.builder, context.target, context.gpu)
    check_precisions(context.recipe, context.gpu)
    if tune or context.recipe.verify.require_engine:
        require_gpu(context.recipe.builder.device, "tuning" if tune else "`verify.require_engine`")


def _recipe_and_folder(
    recipe: Recipe | Location, out: Location, cache_dir: Location | None
) -> tuple[Recipe | Location, Path]:
    """If `recipe` is the path of a manifest, return the recipe in it and the manifest's folder."""
    if isinstance(recipe, Recipe) or Path(recipe).suffix != ".json":
        return recipe, Path(out)
    folder = Path(recipe).parent
    values = locations.recipe_in(Manifest.read(Path(recipe)), folder, FolderLabels(cache_dir))
    return Recipe.model_validate(values), folder
