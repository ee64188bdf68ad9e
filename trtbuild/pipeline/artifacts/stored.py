"""Opens what an earlier build left in its output folder."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trtbuild.cache.digests import Digests
from trtbuild.engine.gpu import require_gpu
from trtbuild.errors import RecipeError, TrtbuildError
from trtbuild.pipeline.artifacts import locations, provenance, publishing
from trtbuild.pipeline.build import make_graphs
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.exporting import revisions
from trtbuild.recipe.checkouts import files_of
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.manifest import Manifest
from trtbuild.records.stages import Runnable
from trtbuild.targets.target import require_installed, resolve

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    """A finished build in an output folder: its manifest, and the paths of its files."""

    manifest: Manifest
    paths: dict[str, Path]
    """Where each of the build's files is, by file name."""

    @classmethod
    def whole(cls, manifest: Manifest, out: Path, digests: Digests) -> Stored:
        """Open a build, and raise unless each of its files has the hash in the manifest."""
        paths = {file.name: out.absolute() / file.name for file in manifest.files.values()}
        for file in manifest.files.values():
            if (found := _digest_of(out / file.name, digests)) != file.sha256:
                problem = "is not the file that its manifest describes" if found else "is missing"
                raise RecipeError(
                    f"{out / file.name} {problem}", fix="copy all files of one build together"
                )
        return cls(manifest, paths)

    def path(self, role: str) -> Path | None:
        return self.paths[self.manifest.files[role].name] if role in self.manifest.files else None

    def runnable(self, part: Manifest, options: Builder) -> Runnable:
        files = {role: self.paths[file.name] for role, file in part.files.items()}
        if self.manifest.generation:  # NAME.npz then holds a user's calls, not the plan's inputs.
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


def _digest_of(path: Path, digests: Digests) -> str | None:
    try:
        return digests.of(path)
    except PermissionError as error:
        raise RecipeError(
            f"this user may not read {path}",
            fix="samples keep the permissions of their originals; ask the owner to share the file",
        ) from error


def built(context: BuildContext, out: Path) -> Stored:
    """Open the build in `out`, and raise an error if it has no plan that matches the recipe.

    If the recipe was loaded from a YAML file, the model and samples must be unchanged too.
    """
    recipe = context.recipe
    manifest = (
        _current(context, out)
        if files_of(recipe)
        else publishing.previous_manifest(out, recipe.name)
    )
    if not (
        manifest
        and manifest.plans
        and provenance.has_the_plan_of(
            locations.located(manifest, out, context.cache.places), recipe
        )
    ):
        raise RecipeError(
            f"{out} holds no plan of this recipe that is up to date",
            fix="run `trtbuild build` first",
        )
    samples = (out / file.name for file in manifest.sample_copies)
    if private := [path for path in samples if path.exists() and not os.access(path, os.R_OK)]:
        logger.warning("this user may not read %s, so generated inputs are used", private[0])
        manifest = _without_samples(manifest)
    return Stored.whole(manifest, out, context.cache.digests)


def refuse_an_outdated_plan(context: BuildContext, out: Path) -> None:
    """Raise if trtbuild built the plan in `out` before the recipe or its input files changed.

    A plan that the manifest does not list, such as one from trtexec, is accepted.
    """
    recipe, cache = context.recipe, context.cache
    manifest = publishing.previous_manifest(out, recipe.name)
    if manifest is None or not files_of(recipe):
        return
    located = locations.located(manifest, out, cache.places)
    is_current = _current(context, out) and provenance.has_the_plan_of(located, recipe)
    for plan in (*manifest.earlier_plans, *(() if is_current else manifest.plans)):
        if cache.digests.of(out / plan.name) == plan.sha256:
            raise RecipeError(
                f"{out / plan.name} was built before the recipe or its files changed",
                fix="run `trtbuild build` first, or pass the build's NAME.json to time this plan",
            )


def to_run(context: BuildContext, out: Path, plan: Path | None = None) -> Stored:
    """Open the plans for `verify` or `bench`, and re-export the ONNX graph if it is out of date."""
    recipe, digests = context.recipe, context.cache.digests
    gpu = require_gpu(recipe.builder.device, "running a plan", "run this on a machine with a GPU")
    if recipe.has_parts:
        manifest = _whole_build(context, out, plan)
        paths = {file.name: out.absolute() / file.name for file in manifest.files.values()}
    else:
        if not (plan := (plan or out / f"{recipe.name}.plan").absolute()).is_file():
            raise RecipeError(f"there is no plan {plan}", fix="run `trtbuild build` first")
        if (current := _current(context, out)) and _has_its_samples(current, out, digests):
            manifest = current
            paths = {file.name: out / file.name for file in current.files.values()}
        else:
            manifest, files = make_graphs(context)
            manifest = publishing.as_stored(context, manifest, out)
            paths = {manifest.files[role].name: path for role, path in files.items()}
        paths[f"{manifest.name}.plan"] = plan
        if not manifest.plans or digests.of(plan) != manifest.plans[0].sha256:
            manifest = manifest.with_warning(f"{plan} does not come from this build of the model")
            own = tuple(each for each in manifest.profiles if each.bucket is None)
            manifest = manifest.model_copy(update={"profiles": own, "padding": None})
    require_installed(resolve(manifest.target.partition("-")[0]))
    return Stored(manifest.model_copy(update={"gpu": gpu}), paths)


def _whole_build(context: BuildContext, out: Path, plan: Path | None) -> Manifest:
    if plan:
        raise RecipeError(
            "`--plan` cannot be used with a recipe that has `kv_cache` or `split`",
            fix="omit `--plan`, to use the plans in the output folder",
        )
    manifest, digests = _current(context, out), context.cache.digests
    if not (manifest and manifest.plans and _has_its_samples(manifest, out, digests)) or any(
        digests.of(out / f.name) != f.sha256 for f in manifest.plans
    ):
        raise RecipeError(
            f"{out} holds no complete build of this recipe", fix="run `trtbuild build` first"
        )
    return manifest


def _current(context: BuildContext, out: Path) -> Manifest | None:
    """Return the manifest in `out` if its graphs are up to date, without loading the model."""
    recipe, digests = context.recipe, context.cache.digests
    if (manifest := publishing.previous_manifest(out, recipe.name)) is None:
        return None
    located = locations.located(manifest, out, context.cache.places)
    graphs = [
        file for file in _without_samples(manifest).files.values() if file not in manifest.plans
    ]
    is_current = (
        provenance.has_the_graph_of(located, recipe)
        and all(digests.of(out / file.name) == file.sha256 for file in graphs)
        and not provenance.changes_since(located, digests, recipe).changed
        and not _has_hub_moved(context, manifest)
    )
    return manifest if is_current else None


def _has_hub_moved(context: BuildContext, manifest: Manifest) -> bool:
    """Return whether the model's Hugging Face revision points at another commit than was built."""
    if manifest.hub and files_of(context.recipe):
        with suppress(TrtbuildError):  # This machine may lack the model's library or a network.
            return revisions.commit_of(context.cache, context.recipe.model) != manifest.hub
    return False


def _has_its_samples(manifest: Manifest, out: Path, digests: Digests) -> bool:
    return all(
        _digest_of(out / file.name, digests) == file.sha256 for file in manifest.sample_copies
    )


def _without_samples(manifest: Manifest) -> Manifest:
    """Return the manifest without its sample files, which other users may be unable to read."""
    files = {
        role: file for role, file in manifest.files.items() if file not in manifest.sample_copies
    }
    return manifest.model_copy(update={"files": files})
