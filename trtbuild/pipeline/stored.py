"""Opens, checks and times what an earlier build left in its output folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtbuild.cache.digests import Digests
from trtbuild.engine.gpu import require_gpu
from trtbuild.errors import RecipeError
from trtbuild.pipeline import publishing, results, tuning
from trtbuild.pipeline.parts.assembly import parts_of
from trtbuild.pipeline.stages import Pipeline
from trtbuild.pipeline.variants import variant
from trtbuild.recipe import Recipe
from trtbuild.recipe.builder import Builder
from trtbuild.recipe.moving import Move, files_of
from trtbuild.records.manifest import Manifest
from trtbuild.records.stages import Runnable
from trtbuild.targets.target import require_installed, resolve

_NOT_IN_THE_GRAPH = ("builder", "target", "verify")
Shapes = Sequence[Mapping[str, int]]


@dataclass(frozen=True)
class Stored:
    manifest: Manifest
    paths: dict[str, Path]
    """By file name."""

    @classmethod
    def whole(cls, manifest: Manifest, out: Path, digests: Digests) -> Stored:
        """Raises unless each file in `out` is the one that the manifest describes."""
        paths = {file.name: out.absolute() / file.name for file in manifest.files.values()}
        for file in manifest.files.values():
            if (found := digests.of(paths[file.name])) != file.sha256:
                problem = "is not the file that its manifest describes" if found else "is missing"
                raise RecipeError(
                    f"{out / file.name} {problem}", fix="copy all files of one build together"
                )
        return cls(manifest, paths)

    def path(self, role: str) -> Path | None:
        return self.paths[self.manifest.files[role].name] if role in self.manifest.files else None

    def runnable(self, part: Manifest, options: Builder) -> Runnable:
        files = {role: self.paths[file.name] for role, file in part.files.items()}
        if self.manifest.generation:  # those are the calls of the whole, and not this plan's inputs
            files.pop("samples", None)
        return Runnable(
            module=part.tensorrt_module,
            options=options,
            bindings=part.bindings,
            profiles=part.profiles,
            padding=part.padding,
            arithmetic=part.arithmetic,
            files=files | {"plan": self.paths[f"{part.name}.plan"]},
        )


def verified(pipeline: Pipeline, out: Path, plan: Path | None) -> Manifest:
    stored, recipe = _stored(pipeline, out, plan), pipeline.recipe
    from trtbuild.pipeline.engine_check import cases_by_onnxruntime, check_engine

    def checked(part: Manifest) -> Manifest:
        runnable = stored.runnable(part, recipe.builder)
        files, limits = runnable.files, recipe.verify
        cases = cases_by_onnxruntime(part, files["onnx"], files.get("samples"), limits)
        return part.with_engine_check(
            check_engine(runnable, limits, cases, pipeline.cache.scratch())
        )

    manifest = stored.manifest
    if not recipe.has_parts:
        return checked(manifest)
    from trtbuild.pipeline.parts import together

    if not manifest.generation:  # with noise in the first part, only these compare the others
        manifest = manifest.model_copy(
            update={"parts": {n: checked(p) for n, p in manifest.parts.items()}}
        )
    cases = together.answered_again(manifest, stored.paths)
    check = together.check_on_the_gpu(
        manifest, stored.paths, recipe, cases, pipeline.cache.scratch()
    )
    return manifest.with_engine_check(check)


def timed(pipeline: Pipeline, out: Path, shapes: Shapes, *, layers: bool, calls: int) -> Manifest:
    if not pipeline.recipe.has_parts:
        tuning.shapes_to_time(pipeline.recipe.profiles, shapes)  # which needs no GPU to refuse them
    stored = _stored(pipeline, out)
    from trtbuild.pipeline.timing import mixed_shapes, serve, time_plan

    def measured(part: Manifest, index: int) -> Manifest:
        runnable, scratch = stored.runnable(part, pipeline.recipe.builder), pipeline.cache.scratch()
        profiles = [each.dimensions for each in part.profiles if each.is_the_recipes]
        elsewhere = {
            n for p in stored.manifest.each_part for each in p.profiles for n in each.dimensions
        }
        elsewhere -= {name for each in profiles for name in each}
        sizes = tuning.shapes_to_time(
            profiles, [{n: s for n, s in each.items() if n not in elsewhere} for each in shapes]
        )
        mixed = [] if shapes or calls < 1 or pipeline.recipe.has_parts else mixed_shapes(runnable)
        traffic = serve(runnable, mixed, calls, scratch).traffic if len(mixed) > 1 else None
        if layers:
            own = (
                list(parts_of(pipeline).values())[index] if pipeline.recipe.has_parts else pipeline
            )
            detailed = variant(own.leaving_out(part.left_out), {"builder.layer_details": True})
            timings = tuning.timings(detailed, sizes, layers=True)
        else:
            timings = time_plan(runnable, sizes, scratch)
        return part.model_copy(update={"latency": timings, "traffic": traffic})

    parts = [measured(part, index) for index, part in enumerate(stored.manifest.each_part)]
    if not stored.manifest.parts:
        return parts[0]
    return stored.manifest.model_copy(
        update={"parts": dict(zip(stored.manifest.parts, parts, strict=True))}
    )


def built(pipeline: Pipeline, out: Path) -> Stored:
    """A recipe's file must still give this build. A manifest stands for the build as it was."""
    recipe = pipeline.recipe
    manifest = (
        _current(pipeline, out)
        if files_of(recipe)
        else publishing.previous_manifest(out, recipe.name)
    )
    if not (manifest and manifest.plans and _is_built_from(manifest, recipe, without=("verify",))):
        raise RecipeError(
            f"{out} holds no plan of this recipe as it is now", fix="run `trtbuild build` first"
        )
    return Stored.whole(manifest, out, pipeline.cache.digests)


def _stored(pipeline: Pipeline, out: Path, plan: Path | None = None) -> Stored:
    """Plans that this machine is to run, with the manifest of the recipe's graphs."""
    recipe, digests = pipeline.recipe, pipeline.cache.digests
    gpu = require_gpu(recipe.builder.device, "running a plan", "run this on one that has")
    if recipe.has_parts:
        manifest = _whole_build(pipeline, out, plan)
        paths = {file.name: out.absolute() / file.name for file in manifest.files.values()}
    else:
        if not (plan := (plan or out / f"{recipe.name}.plan").absolute()).is_file():
            raise RecipeError(f"there is no plan {plan}", fix="run `trtbuild build` first")
        if current := _current(pipeline, out):
            manifest, paths = (
                current,
                {file.name: out / file.name for file in current.files.values()},
            )
        else:
            manifest, files = results.graph_of(pipeline)
            paths = {manifest.files[role].name: path for role, path in files.items()}
        paths[f"{manifest.name}.plan"] = plan
        if not manifest.plans or digests.of(plan) != manifest.plans[0].sha256:
            manifest = manifest.with_warning(f"{plan} does not come from this build of the model")
            own = tuple(each for each in manifest.profiles if each.bucket is None)
            manifest = manifest.model_copy(update={"profiles": own, "padding": None})
    require_installed(resolve(manifest.target.partition("-")[0]))
    return Stored(manifest.model_copy(update={"gpu": gpu}), paths)


def _whole_build(pipeline: Pipeline, out: Path, plan: Path | None) -> Manifest:
    if plan:
        raise RecipeError(
            "`--plan` takes a plan that stands alone, and not one with `kv_cache` or `split`"
        )
    manifest, digests = _current(pipeline, out), pipeline.cache.digests
    if not (manifest and manifest.plans) or any(
        digests.of(out / f.name) != f.sha256 for f in manifest.plans
    ):
        raise RecipeError(
            f"{out} holds no whole build of this recipe", fix="run `trtbuild build` first"
        )
    return manifest


def _current(pipeline: Pipeline, out: Path) -> Manifest | None:
    """The manifest in `out` while its graphs are the recipe's, so that no torch is needed."""
    recipe, digests = pipeline.recipe, pipeline.cache.digests
    if (manifest := publishing.previous_manifest(out, recipe.name)) is None:
        return None
    graphs = [file for file in manifest.files.values() if file not in manifest.plans]
    move = Move.between(manifest.recipe_files, recipe)
    is_current = (
        _is_built_from(manifest, recipe, without=_NOT_IN_THE_GRAPH)
        and all(digests.of(out / file.name) == file.sha256 for file in graphs)
        and all(
            digests.of(move.find(path)) in (None, sha) for path, sha in manifest.sources.items()
        )
    )
    return manifest if is_current else None


def _is_built_from(manifest: Manifest, recipe: Recipe, *, without: Sequence[str]) -> bool:
    built_from = Recipe.model_validate(manifest.recipe).as_json(without=without)
    move = Move.between(manifest.recipe_files, recipe)
    return move.same(built_from, recipe.as_json(without=without))
